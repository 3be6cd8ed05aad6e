"""Printing: results to standard output, notes to standard error, and users' text always as text."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from fmx.core.progress import printable


def say(text: str) -> None:
    click.echo(printable(text))


def emit(record: dict[str, object]) -> None:
    """Print one JSON line. JSON has no NaN, so it becomes null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    print(json.dumps(finite, default=str))


def table(headings: Sequence[str], rows: Iterable[Sequence[object] | None], text_columns: int = 1) -> None:
    """Print a table whose first columns are text and the rest numbers. None draws a rule."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for number, heading in enumerate(headings):
        grid.add_column(Text(heading), justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        if row is None:
            grid.add_section()
        else:
            grid.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 240).print(grid, "")


def say_trtexec(path: Path | str) -> None:
    from fmx.reports.trtexec import trtexec_lines
    from fmx.runtime.model_file import ModelFile

    for line in trtexec_lines(ModelFile.read(path)):
        say(line)


def shape(sizes: Sequence[int]) -> str:
    return "x".join(str(size or "?") for size in sizes)


def optional(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
