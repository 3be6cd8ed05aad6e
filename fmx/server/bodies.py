"""Reading request bodies within the limits."""

import asyncio
import io
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from python_multipart.multipart import File, FormParser, parse_options_header
from starlette.requests import Request

from fmx.core.errors import FmxError, LimitError
from fmx.server.limits import Limits, Refusal

_SLOWEST_BYTES_PER_SECOND = 20_000
_MAX_PARTS = 32


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._buffered = limits, 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the body, which counts against the server's memory until the block ends."""
        limits, size, chunks = self._limits, 0, []
        _check_size(int(request.headers.get("content-length", 0)), limits.body_bytes)
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            try:
                async with asyncio.timeout(limits.patience_seconds) as timeout:
                    async for chunk in request.stream():
                        size += len(chunk)
                        self._buffered += len(chunk)
                        _check_size(size, limits.body_bytes)
                        if self._buffered > limits.buffered_bytes:
                            raise Refusal(503, "too many large uploads at once; try again shortly")
                        chunks.append(chunk)
                        if len(chunks) > 1 and chunk:
                            timeout.reschedule(
                                limits.patience_seconds + min(clock(), started + size / _SLOWEST_BYTES_PER_SECOND)
                            )
            except TimeoutError:
                raise Refusal(408, "the body arrived too slowly") from None
            chunks[:] = [b"".join(chunks)]
            yield chunks.pop()
        finally:
            chunks.clear()
            self._buffered -= size


def decompress(body: bytes, headers: Mapping[str, str], limit: int) -> bytes:
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, "Content-Encoding must be gzip or deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise FmxError(f"the body is not valid {encoding}") from error
    _check_size(len(plain), limit)
    if not inflater.eof or inflater.unused_data:
        raise FmxError(f"the body is not one whole {encoding} stream")
    return plain


def uploaded_file(body: bytes, headers: Mapping[str, str]) -> bytes:
    """Return the one file in a multipart form, or else the body itself."""
    kind, options = parse_options_header(headers.get("content-type"))
    if kind != b"multipart/form-data":
        return body
    boundary, files = options.get(b"boundary", b""), list[File]()
    if not boundary or body.count(b"--" + boundary) > _MAX_PARTS:
        raise FmxError(f"a multipart body needs a boundary, and fewer than {_MAX_PARTS} parts")
    try:
        parser = FormParser(
            kind.decode(), lambda _: None, files.append, boundary=boundary, config={"MAX_MEMORY_FILE_SIZE": len(body)}
        )
        parser.write(body)
        parser.finalize()
    except (ValueError, KeyError, AssertionError) as error:
        raise FmxError("the multipart body is malformed") from error
    if len(files) != 1:
        raise FmxError(f"send exactly one file, not {len(files)}")
    assert isinstance(files[0].file_object, io.BytesIO)
    return files[0].file_object.getvalue()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(f"the body is over the limit of {limit} bytes")
