"""Listening, safely by default, until SIGTERM or Ctrl-C."""

import asyncio
import contextlib
import ipaddress
import signal
import socket
import threading
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fmx.core.errors import FmxError, first_line
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.runtime.classifier import Classifier
from fmx.server.app import create_app
from fmx.server.limits import Limits

_MAX_CONNECTIONS = 2048
_MAX_HEADER_BYTES = 64 * 1024


def serve(
    model: Classifier | StrPath | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    api_key: str | None = None,
    allow_anonymous: bool = False,
    limits: Limits = Limits(),
) -> None:
    """Serve until stopped, then finish the requests that were accepted. Port 0 takes a free one."""
    api_key = (api_key or "").strip() or None  # a key from a file often ends in a newline
    with _bind(host, port, guarded=bool(api_key) or allow_anonymous) as listener:
        app = create_app(model if isinstance(model, Classifier) else Classifier(model), limits, api_key)
        config = uvicorn.Config(
            app,
            http=_impatient_protocol(limits.patience_seconds),
            ws="none",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_MAX_CONNECTIONS,
        )
        server = uvicorn.Server(config)
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has finished, which would read as a crash.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        log.info(f"serving on http://{f'[{address}]' if ':' in address else address}:{port}")
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


def _bind(host: str, port: int, guarded: bool) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not guarded and not ipaddress.ip_address(address[0]).is_loopback:
            raise FmxError(f"other machines can reach {host}; set FMX_API_KEY or --api-key, or pass --allow-anonymous")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise FmxError(
            f"cannot listen on {host}:{port}: {first_line(error)}; choose another --host or --port"
        ) from error
    return listener


def _impatient_protocol(patience_seconds: float) -> type[asyncio.Protocol]:
    class Impatient(HttpToolsProtocol):
        """uvicorn waits for ever for headers and for slow readers, and takes headers of any size."""

        _header_bytes: int | None = 0  # None while a body arrives

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._watchdog = self.loop.call_later(patience_seconds, self._check, None)

        def connection_lost(self, exc: Exception | None) -> None:
            self._watchdog.cancel()
            super().connection_lost(exc)

        def data_received(self, data: Any) -> None:  # its type differs between uvicorn's releases
            if self._header_bytes is not None:
                self._header_bytes += len(data)
            super().data_received(data)
            if (self._header_bytes or 0) > _MAX_HEADER_BYTES:
                self.transport.abort()

        def on_headers_complete(self) -> None:
            self._header_bytes = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._header_bytes = 0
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
