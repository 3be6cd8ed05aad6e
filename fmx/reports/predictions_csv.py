"""Predictions as CSV, one row for each picture."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fmx.core.files import StrPath, atomic_path
from fmx.reports.text import spreadsheet_safe
from fmx.runtime.classifier import Outcome


@contextmanager
def csv_rows(path: StrPath, with_tags: bool = False) -> Iterator[Callable[[Outcome], None]]:
    """Yield a function that adds a row. The file appears, whole, when the block ends."""
    with (
        atomic_path(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(("path", "index", "label", "confidence", "error", *(["tags"] if with_tags else [])))

        def add(outcome: Outcome) -> None:
            best = outcome.prediction
            answer = (best.index, spreadsheet_safe(best.label), f"{best.confidence:.6f}") if best else ("", "", "")
            row = [spreadsheet_safe(str(outcome.picture)), *answer, spreadsheet_safe(outcome.error or "")]
            if with_tags:
                row.append(spreadsheet_safe("|".join(best.tags or ()) if best else ""))
            writer.writerow(row)

        yield add
