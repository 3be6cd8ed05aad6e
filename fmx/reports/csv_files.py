"""Results as CSV, one row for each picture."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fmx.core.files import StrPath, atomic_path
from fmx.reports.text import spreadsheet_safe
from fmx.runtime.classifier import Classifier, Outcome
from fmx.runtime.evaluation import Evaluation

Row = Mapping[str, object]


@contextmanager
def prediction_rows(
    path: StrPath, classifier: Classifier, top_k: int, with_frames: bool
) -> Iterator[Callable[[str, Outcome], None]]:
    """Yield a function that adds a row, for a source's name. The file appears, whole, when the block ends."""
    columns = ["path", "index", "label", "confidence", "error"]
    columns += ["tags"] if classifier.scoring.is_multi_label else []
    columns += ["unknown"] if classifier.model.unknown else []
    columns += ["frame", "seconds"] if with_frames else []
    ranks = range(1, min(top_k, len(classifier.labels)))
    columns += [_numbered(name, rank) for rank in ranks for name in ("index", "label", "confidence")]

    def row(source: str, outcome: Outcome) -> Row:
        cells: dict[str, object] = {"path": source, "error": outcome.error}
        cells |= {"frame": outcome.frame, "seconds": outcome.seconds}
        if best := outcome.prediction:
            cells |= {"tags": "|".join(best.tags or ()), "unknown": best.unknown}
            for rank, score in enumerate(best.top[:top_k]):
                for name in ("index", "label", "confidence"):
                    cells[_numbered(name, rank)] = getattr(score, name)
        return cells

    with _rows(path, columns) as add:
        yield lambda source, outcome: add(row(source, outcome))


def write_evaluation_rows(path: StrPath, results: Sequence[Evaluation]) -> None:
    """The columns of a second model end in _2, and so on."""
    columns, rows = ["path", "actual", "error"], dict[str, dict[str, object]]()
    for number, result in enumerate(results):
        fields = ["predicted", "confidence", "right", *([] if result.unknown is None else ["unknown"])]
        columns += [_numbered(field, number) for field in fields]
        for answer in result.answers:
            row = rows.setdefault(answer.name, {"actual": answer.actual})
            row |= {_numbered(field, number): getattr(answer, field) for field in fields}
        for name, error in result.errors.items():
            rows.setdefault(name, {})["error"] = error
    with _rows(path, columns) as add:
        for name, row in rows.items():
            add({"path": name, **row})


@contextmanager
def _rows(path: StrPath, columns: Sequence[str]) -> Iterator[Callable[[Row], None]]:
    with (
        atomic_path(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        yield lambda row: writer.writerow([_cell(row.get(name)) for name in columns])


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number + 1}" if number else name


def _cell(value: object) -> object:
    if isinstance(value, str):
        return spreadsheet_safe(value)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6f}" if isinstance(value, float) else value
