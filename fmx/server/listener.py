"""Serving, safely by default, until SIGTERM or Ctrl-C."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from fmx.core.errors import FmxError
from fmx.core.machine import kept_signals, usable_cpus
from fmx.core.progress import log
from fmx.runtime.classifier import Classifier
from fmx.runtime.describing import described
from fmx.runtime.model_file import ModelFile
from fmx.server import settings as checks
from fmx.server.limits import Limits
from fmx.server.settings import Build, Model, Settings
from fmx.server.supervisor import supervise

_STOPS = (signal.SIGINT, signal.SIGTERM)


def serve(
    model: Model | Sequence[Model] = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    api_key: str | None = None,
    allow_anonymous: bool = False,
    limits: Limits = Limits(),
    workers: int | None = None,
    cors: str | Sequence[str] = (),
    device: str | None = None,
    threads: int | None = None,
    owns_process: bool = False,
    **flags: Any,
) -> None:
    """Serve until stopped, then finish the requests that were accepted. Port 0 takes a free one.

    `flags` are a Classifier's `labels`, `preprocessing` and `task`. The server is a child process, unless this one is
    its to take over: workers import the main module again, and their supervisor handles signals and logging.
    """
    api_key, origins = checks.check_key(api_key), checks.check_origins(cors)
    address, port = checks.free_address(host, port, guarded=bool(api_key) or allow_anonymous)
    models = [model] if model is None or isinstance(model, str | os.PathLike | Classifier) else list(model)
    files = [
        each.model if isinstance(each, Classifier) else described(ModelFile.read(each), **flags) for each in models
    ]
    if not files:
        raise FmxError("there is no model to serve")
    checks.check_names(files)
    session = next((each.session for each in models if isinstance(each, Classifier)), None)
    device = device or (session.device if session else "auto")
    threads = threads or (session.threads if session else usable_cpus())
    settings = Settings(
        address=address,
        port=port,
        workers=checks.worker_count(files, device, threads, workers),
        threads=threads,
        device=device,
        limits=limits,
        api_key=api_key,
        origins=origins,
        log_level=log.getEffectiveLevel(),
        flags=[
            (file.path, each.flags if isinstance(each, Classifier) else flags)
            for file, each in zip(files, models, strict=True)
        ],
    )
    builds = list(map(Build.of, files))
    del files
    with kept_signals() as numbers:
        for number in set(numbers) - set(_STOPS):
            signal.signal(number, signal.SIG_IGN)  # SIGHUP would kill a server that is still starting
        (supervise if owns_process else _in_a_child)(settings, builds)


def _in_a_child(settings: Settings, builds: list[Build]) -> None:
    """The child stops when its input closes, so it never outlives this process."""
    command = [sys.executable, "-m", "fmx.server.supervisor"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child, kept_signals() as numbers:
        assert child.stdin is not None and child.stdout is not None
        pickle.dump((settings, builds), child.stdin)
        child.stdin.flush()
        for number in numbers:
            signal.signal(number, lambda number, _: child.send_signal(number))
        failure = child.stdout.read().decode()
    if child.returncode and -child.returncode not in _STOPS:  # either can come before the child handles it
        raise FmxError(failure or f"the server stopped with status {child.returncode}")
