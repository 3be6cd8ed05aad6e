"""Listening, safely by default, until SIGTERM or Ctrl-C."""

import contextlib
import ipaddress
import signal
import socket
import threading
from collections.abc import Iterator

import uvicorn

from fmx.core.errors import FmxError, first_line
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.runtime.classifier import Classifier
from fmx.server.app import create_app
from fmx.server.connections import impatient_protocol
from fmx.server.limits import Limits

_MAX_CONNECTIONS = 2048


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
    if api_key is not None and not (api_key := api_key.strip()):  # a key from a file often ends in a newline
        raise FmxError("the API key is empty; give one, or leave out --api-key and unset FMX_API_KEY")
    with _bind(host, port, guarded=bool(api_key) or allow_anonymous) as listener:
        app = create_app(model if isinstance(model, Classifier) else Classifier(model), limits, api_key)
        config = uvicorn.Config(
            app,
            http=impatient_protocol(limits.patience_seconds),
            ws="none",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_MAX_CONNECTIONS,
        )
        server = uvicorn.Server(config)
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        with contextlib.suppress(KeyboardInterrupt), _stopping_on_sigterm(server):
            log.info(f"serving on http://{f'[{address}]' if ':' in address else address}:{port}")
            server.run([listener])


@contextlib.contextmanager
def _stopping_on_sigterm(server: uvicorn.Server) -> Iterator[None]:
    """uvicorn raises the signal again once it has finished, which would read as a crash."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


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
