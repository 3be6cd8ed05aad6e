"""Reading request bodies within the limits."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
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


def is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


async def uploaded_file(body: bytes, headers: Headers) -> bytes:
    """Return the one file in a multipart form."""

    async def chunks() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(headers, chunks(), max_files=_MAX_PARTS, max_fields=_MAX_PARTS)
    parser.spool_max_size = len(body)  # it is in memory already, and counted there
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise FmxError(f"the multipart body is malformed: {error}") from error
    files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
    if len(files) != 1:
        raise FmxError(f"send exactly one file, not {len(files)}")
    return await files[0].read()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(f"the body is over the limit of {limit} bytes")
