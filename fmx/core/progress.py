"""Notes and progress bars. Both go to standard error, and only when the `fmx` logger is at INFO."""

import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr

log = logging.getLogger("fmx")


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, which a terminal would obey or choke on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def note(text: str) -> None:
    sys.stderr.write(f"{printable(text)}\n")


def log_to_stderr(level: int) -> None:
    """For a process that is fmx's own."""
    log.handlers, log.propagate = [_NoteHandler()], False
    log.setLevel(level)


@contextmanager
def silenced() -> Iterator[None]:
    """Hide what a library logs, warns and prints to standard error meanwhile."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)


@contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar."""
    if not log.isEnabledFor(logging.INFO):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda amount: bar.advance(task, amount)
