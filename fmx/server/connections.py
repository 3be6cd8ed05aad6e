"""What uvicorn's HTTP/1.1 protocol lacks: limits on slow clients and long headers, and declining an upgrade."""

import asyncio
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 64 * 1024
_END_OF_HEADERS = b"\r\n\r\n"
_UPGRADE_HEADER = re.compile(rb"(?i)\r\nupgrade:[^\r]*")


def impatient_protocol(patience_seconds: float) -> type[asyncio.Protocol]:
    class Impatient(HttpToolsProtocol):
        """uvicorn waits for ever for headers and for slow readers, and takes headers of any size."""

        _head: bytes | None = b""  # held back until the headers are whole; None while the parser has a request
        _header_bytes: int | None = None  # of a request whose headers the parser is still reading

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._watchdog = self.loop.call_later(patience_seconds, self._check, None)

        def connection_lost(self, exc: Exception | None) -> None:
            self._watchdog.cancel()
            super().connection_lost(exc)

        def data_received(self, data: bytes | memoryview) -> None:
            if self._head is not None:
                data = self._head + bytes(data)
                end = data.find(_END_OF_HEADERS, max(0, len(self._head) - len(_END_OF_HEADERS)))
                if (len(data) if end < 0 else end) > _MAX_HEADER_BYTES:
                    return self.transport.abort()
                if end < 0:
                    self._head = data
                    return
                self._head = None
                if _UPGRADE_HEADER.search(data, 0, end):  # the parser would drop the body of one that offers HTTP/2
                    data = _UPGRADE_HEADER.sub(b"", data[:end]) + data[end:]
            elif self._header_bytes is not None:
                self._header_bytes += len(data)
            super().data_received(data)
            if (self._header_bytes or 0) > _MAX_HEADER_BYTES:
                self.transport.abort()

        def on_message_begin(self) -> None:
            self._head, self._header_bytes = None, 0  # a pipelined request begins inside the bytes of the one before
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._header_bytes = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._head = b""
            super().on_message_complete()

        def _check(self, stalled_before: object) -> None:
            stalled = self.cycle is None or self.cycle.response_complete or self.flow.write_paused
            if stalled and self.cycle is stalled_before:
                self.transport.abort()
            else:
                self._watchdog = self.loop.call_later(
                    patience_seconds / 2, self._check, self.cycle if stalled else None
                )

    return Impatient
