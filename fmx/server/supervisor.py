"""The server's first process. Granian keeps its workers alive, and this hands them their models."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
from functools import partial
from multiprocessing import AuthenticationError, current_process
from multiprocessing.connection import Connection, Listener
from typing import Any

from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings

from fmx.core.errors import FmxError
from fmx.core.machine import kept_signals
from fmx.core.progress import log, log_to_stderr
from fmx.server.board import Board
from fmx.server.settings import Build, Settings
from fmx.server.worker import start_worker

_BACKLOG, _MAX_HEADER_BYTES = 2048, 64 * 1024
_LONGEST_GOODBYE_SECONDS = 60


class _Crew:
    """Talks to each worker: it sends builds, hears whether they work, and then says whether to serve them."""

    def __init__(self, settings: Settings, builds: list[Build], listener: Listener, server: Any) -> None:
        self.board, self.failure = Board(settings.workers), ""
        self._settings, self._builds, self._listener, self._server = settings, builds, listener, server
        self._links: dict[int, Connection] = {}  # by the worker's row on the board
        self._talking = threading.Lock()

    def enlist(self) -> None:
        """Give each new worker the builds that are live, for as long as the server runs."""
        workers, is_started = self._settings.workers, False
        while True:
            try:
                newcomers = [self._listener.accept() for _ in range(1 if is_started else workers)]
            except (AuthenticationError, EOFError, ConnectionError):
                continue
            except OSError:
                return
            with self._talking:
                self._forget_the_dead()
                links = dict(zip(sorted(set(range(workers)) - self._links.keys()), newcomers, strict=False))
                problem = self._offer(links, self._builds)
                self._links |= links
            if problem and not is_started:
                self.fail(problem)
                if self.failure:
                    os.kill(os.getpid(), signal.SIGTERM)
                return
            if is_started:
                log.warning(f"a worker died, and {f'its successor failed: {problem}' if problem else 'was replaced'}")
            else:
                is_started = True
                _announce(self._settings)

    def fail(self, problem: str) -> None:
        """A stop kills the workers that are still loading, which is no failure."""
        if not self._server.interrupt_signal:
            self.failure = self.failure or problem

    def reload(self) -> None:
        """Every worker has the new models warm before any serves them."""
        with self._talking:
            try:
                builds = self._settings.read_again()
            except (FmxError, OSError) as error:
                problem = str(error)
            else:
                self._forget_the_dead()
                problem = self._offer(self._links, builds) if self._links else "no worker is running yet"
            if problem:
                log.warning(f"not reloading, so the earlier models go on serving: {problem}")
            else:
                self._builds = builds
                log.info("reloaded")

    def _offer(self, links: dict[int, Connection], builds: list[Build]) -> str:
        """Return why the builds were turned down, if they were."""
        problems = []
        for row, link in links.items():
            with contextlib.suppress(OSError):  # a death shows when it is heard from
                link.send((row, builds))
        for link in links.values():
            try:
                problems.append(link.recv())
            except (EOFError, OSError):
                problems.append("a worker died while it loaded the models")
        for link in links.values():
            with contextlib.suppress(OSError):
                link.send(not any(problems))
        return next(filter(None, problems), "")

    def _forget_the_dead(self) -> None:
        """A worker speaks only when it is asked, so a link with something to read has closed."""
        for row in [row for row, link in self._links.items() if link.poll()]:
            self._links.pop(row).close()


def supervise(settings: Settings, builds: list[Build]) -> None:
    """Run in the main thread of a process that is the server's own."""
    patience_ms = max(1, round(1000 * settings.limits.patience_seconds))
    server = Granian(
        "fmx",
        settings.address,
        settings.port,
        interface=Interfaces.RSGI,
        workers=settings.workers,
        http=HTTPModes.http1,
        websockets=False,
        backlog=_BACKLOG,
        http1_settings=HTTP1Settings(header_read_timeout=patience_ms, max_buffer_size=_MAX_HEADER_BYTES),
        respawn_failed_workers=True,
        workers_kill_timeout=_LONGEST_GOODBYE_SECONDS,
        log_enabled=False,
    )
    with Listener(backlog=settings.workers, authkey=current_process().authkey) as listener, kept_signals():
        crew = _Crew(settings, builds, listener, server)

        @server.on_startup
        def begin() -> None:
            if hasattr(signal, "SIGHUP"):  # Granian's own reload would close the connections, and trust the new files
                signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=crew.reload, daemon=True).start())
            threading.Thread(target=crew.enlist, daemon=True).start()

        try:
            server.serve(target_loader=partial(start_worker, settings, crew.board, listener.address), wrap_loader=False)
        except SystemExit:
            crew.fail("the workers keep dying, so the server has stopped")
    if crew.failure:
        raise FmxError(crew.failure)


def _announce(settings: Settings) -> None:
    """A worker listens only once its models are warm."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.address, settings.address)
    while True:
        with contextlib.suppress(ConnectionError), socket.create_connection((host, settings.port)):
            break
        time.sleep(0.01)
    address = f"[{settings.address}]" if ":" in settings.address else settings.address
    log.info(f"serving on http://{address}:{settings.port}")


def _main() -> None:
    """What `serve` starts. A failure goes to standard output."""
    settings, builds = pickle.load(sys.stdin.buffer)
    log_to_stderr(settings.log_level)

    def stop_with_the_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_the_parent, daemon=True).start()
    try:
        supervise(settings, builds)
    except FmxError as error:
        sys.stdout.buffer.write(str(error).encode(errors="backslashreplace"))
        sys.exit(1)


if __name__ == "__main__":
    _main()
