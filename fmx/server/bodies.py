"""Reading request bodies within the limits."""

import asyncio
import zlib
from collections.abc import AsyncGenerator
from typing import Any

from fmx.core.errors import FmxError, LimitError
from fmx.server.board import BUFFERED, OPEN, Board
from fmx.server.limits import Limits, Refusal

_SLOWEST_BYTES_PER_SECOND = 20_000
_MAX_PARTS, _MOST_OPEN = 32, 2048
_SHORT_BYTES = 16_384  # read in one piece, since each piece is a round trip to another thread


class Body:
    """`async with` gives the bytes, which count against the server's memory until the block ends."""

    def __init__(self, headers: Any, protocol: Any, limits: Limits, board: Board) -> None:
        length = int(headers.get("content-length", -1))
        _check_size(length, limits.body_bytes)
        self._is_short = 0 <= length <= _SHORT_BYTES
        self._protocol, self._limits, self._board, self._size = protocol, limits, board, 0

    async def __aenter__(self) -> bytes:
        self._board.add(OPEN, 1)
        try:
            if self._board.total(OPEN) > _MOST_OPEN:
                raise Refusal(503, "too many requests at once; try again shortly")
            return await self._read()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, TimeoutError):
                raise Refusal(408, "the body arrived too slowly") from None
            if isinstance(error, RuntimeError):  # Granian's errors
                raise Refusal(499, "the client went away") from None
            raise

    async def __aexit__(self, *_: object) -> None:
        self._board.add(BUFFERED, -self._size)
        self._board.add(OPEN, -1)

    async def _read(self) -> bytes:
        limits, reader, chunks = self._limits, None if self._is_short else self._protocol.reader(), []
        clock = asyncio.get_running_loop().time
        started = clock()
        async with asyncio.timeout(limits.patience_seconds) as timeout:
            while True:
                chunk, is_last = await reader.read() if reader else (await self._protocol.read(), True)
                self._size += len(chunk)
                self._board.add(BUFFERED, len(chunk))
                _check_size(self._size, limits.body_bytes)
                if self._board.total(BUFFERED) > limits.buffered_bytes:
                    raise Refusal(503, "too many large uploads at once; try again shortly")
                chunks.append(chunk)
                if is_last:
                    return b"".join(chunks)
                earned = started + self._size / _SLOWEST_BYTES_PER_SECOND
                timeout.reschedule(limits.patience_seconds + min(clock(), earned))


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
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


async def uploaded_file(body: bytes, content_type: str) -> bytes:
    """Return the one file in a multipart form."""
    from starlette.datastructures import Headers, UploadFile
    from starlette.formparsers import MultiPartException, MultiPartParser

    async def chunks() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(
        Headers({"content-type": content_type}), chunks(), max_files=_MAX_PARTS, max_fields=_MAX_PARTS
    )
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
