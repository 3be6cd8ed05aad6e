"""One of the server's processes: it takes its models from the supervisor, and ends when that does."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import warnings
from multiprocessing import current_process
from multiprocessing.connection import Client, Connection
from typing import TYPE_CHECKING, Any

from fmx.core.errors import FmxError, first_line
from fmx.core.progress import log, log_to_stderr
from fmx.server.board import Board
from fmx.server.settings import Settings

if TYPE_CHECKING:
    from fmx.server.served_model import ServedModel


def start_worker(settings: Settings, board: Board, address: str) -> Any:
    """Return the application, with its models warm."""
    from PIL import Image

    from fmx.server.app import App

    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: None)
        # If a stop comes just before uvloop runs, it is held until the next signal.
        asyncio.get_event_loop().call_soon(signal.raise_signal, signal.SIGHUP)
    if hasattr(os, "SCHED_BATCH"):  # or Granian's threads and this one would interrupt each other at every request
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    Image.MAX_IMAGE_PIXELS = settings.limits.pixels
    warnings.filterwarnings("ignore", module="PIL")
    try:
        link = Client(address, authkey=current_process().authkey)
        models = _next_models(link, settings, board)
    except (EOFError, OSError, KeyboardInterrupt):
        models = None
    if models is None:
        raise SystemExit(1)
    app = App(models, settings, board)

    def follow() -> None:
        try:
            while True:
                app.models = _next_models(link, settings, board, is_reload=True) or app.models
        except (EOFError, OSError):
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow, daemon=True).start()
    _keep_to_one_core(settings.workers, board.row)
    gc.collect()
    gc.freeze()  # the modules need not be walked at each collection
    return app


def _keep_to_one_core(workers: int, row: int) -> None:
    """This thread and Granian's then hand requests over on a warm cache. The models' threads exist already, and roam.

    With cores to spare, such as under a container's quota, every server on the host would pick the same ones.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) == workers:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, [cores[row]])


def _next_models(
    link: Connection, settings: Settings, board: Board, is_reload: bool = False
) -> "dict[str, ServedModel] | None":
    """Wait for builds, and return them ready to serve if every worker could load them."""
    from fmx.server.served_model import ServedModel

    row, builds = link.recv()
    if not is_reload:
        board.take(row)
    log_to_stderr(settings.log_level if row == 0 else 100)  # one voice is enough
    models, problem = {}, ""
    try:
        models = {build.path.stem: ServedModel(build, settings, board) for build in builds}
        for model in models.values() if is_reload else ():
            model.check()
    except Exception as error:  # whatever is wrong with a new file, the earlier one must go on serving
        problem = str(error) if isinstance(error, FmxError) else first_line(error)
    log.setLevel(settings.log_level)
    link.send(problem)
    return models if link.recv() else None
