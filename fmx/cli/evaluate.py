"""fmx eval."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fmx.cli import options
from fmx.cli.output import emit, optional, say, table
from fmx.core.files import claim
from fmx.core.progress import note

if TYPE_CHECKING:
    from fmx.runtime.evaluation import Evaluation

_MATRIX_CLASSES = 16
_JSON_FIELDS = (
    "model", "data", "count", "top1", "top1_interval", "top5", "top5_interval", "calibration_error", "unknown",
    "errors",
)  # fmt: skip


@click.command("eval")
@options.data("the pictures to score.", required=True)
@options.models("Repeat it to compare others with the first.")
@click.option("--min-top1", type=options.Percent(), help="Exit with status 1 if a model scores less.")
@options.once("--csv", type=options.ReportPath(), help="Also write a row for each picture.")
@options.labels
@options.task
@options.preprocessing
@options.device
@options.threads
@options.html
@options.as_json
def evaluate(
    data: Path,
    models: tuple[Path | None, ...],
    min_top1: float | None,
    csv: Path | None,
    html: Path | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Measure top-1 and top-5 accuracy, overall and by class."""
    from fmx.reports.csv_files import write_evaluation_rows
    from fmx.runtime import evaluation

    classifiers = [evaluation.Classifier(model, **settings) for model in models]
    with claim(html, csv, inputs=[*(each.model.path for each in classifiers), settings["labels"]]):
        results = [evaluation.evaluate(data, each) for each in classifiers]
        comparisons = [evaluation.compare(results[0], each) for each in results[1:]]
        if csv:
            write_evaluation_rows(csv, results)
        if html:
            from fmx.reports.pages import write_evaluation_page

            write_evaluation_page(html, results, comparisons)
    errors = {name: error for result in results for name, error in result.errors.items()}
    for name, error in errors.items():
        note(f"error: {name}: {error}")
    for result, comparison in zip(results, [None, *comparisons], strict=True):
        if as_json:
            emit(_record(result) | ({"comparison": asdict(comparison)} if comparison else {}))
            continue
        if not comparisons:
            _print_classes(result)
        _print_scores(result, f"{result.model}: " if comparisons else "")
        if comparison:
            say(str(comparison))
    failed = [result for result in results if round(100 * result.top1, 9) < (min_top1 or 0)]
    for result in failed:
        note(f"error: {result.model} scores {result.top1:.2%}, which is under --min-top1 {min_top1:g}")
    return int(bool(errors or failed))


def _record(result: "Evaluation") -> dict[str, object]:
    confusion = [{"actual": a, "predicted": p, "count": count} for (a, p), count in sorted(result.confusion.items())]
    overall = {name: getattr(result, name) for name in _JSON_FIELDS}
    return overall | {"per_class": [asdict(each) for each in result.per_class], "confusion": confusion}


def _print_classes(result: "Evaluation") -> None:
    rows = [
        (each.label, each.taken_for or "", each.count, f"{each.recall:.1%}", optional(each.precision, ".1%"))
        for each in result.worst_first
    ]
    table(("Class", "Most often taken for", "Pictures", "Recall", "Precision"), rows, 2)
    if result.confusion and len(result.labels) <= _MATRIX_CLASSES:
        classes = range(len(result.labels))
        matrix = [(f"{a} {result.labels[a]}", *(result.confusion[a, p] or "" for p in classes)) for a in classes]
        table(("Label \\ answer", *map(str, classes)), matrix)


def _print_scores(result: "Evaluation", prefix: str) -> None:
    for name, share, (low, high) in result.headlines:
        interval = f"95% interval {low:.2%} to {high:.2%}"
        say(f"{prefix}{name} {share:.2%} ({interval}) on {result.count} pictures of {result.data}")
    if result.calibration_error is not None:
        say(f"{prefix}Calibration error {result.calibration_error:.1%}")
    if result.unknown is not None:
        say(f"{prefix}{result.unknown:.1%} of the pictures were marked unknown")
