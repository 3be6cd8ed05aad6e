"""fmx eval."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from fmx.cli import options
from fmx.cli.output import emit, note, optional, say, table
from fmx.core.files import claim

_MATRIX_CLASSES = 16


@click.command("eval")
@options.data("the pictures to score.", required=True)
@options.model
@options.labels
@options.task
@options.preprocessing
@options.device
@options.threads
@options.html
@options.as_json
def evaluate(data: Path, model: Path | None, html: Path | None, as_json: bool, **settings: Any) -> int:
    """Measure top-1 and top-5 accuracy, overall and by class."""
    from fmx.runtime import evaluation

    classifier = evaluation.Classifier(model, **settings)
    with claim(html, inputs=[classifier.model.path, settings["labels"]]):
        result = evaluation.evaluate(data, classifier)
        if html:
            from fmx.reports.pages import write_evaluation_page

            write_evaluation_page(html, result)
    for name, error in result.errors.items():
        note(f"error: {name}: {error}")
    if as_json:
        fields = ("model", "count", "top1", "top1_interval", "top5", "top5_interval", "errors")
        confusion = [
            {"actual": a, "predicted": p, "count": count} for (a, p), count in sorted(result.confusion.items())
        ]
        per_class = [asdict(each) for each in result.per_class]
        emit({**{name: getattr(result, name) for name in fields}, "per_class": per_class, "confusion": confusion})
    else:
        rows = [
            (each.label, each.count, f"{each.recall:.1%}", optional(each.precision, ".1%")) for each in result.per_class
        ]
        table(("Class", "Pictures", "Recall", "Precision"), rows)
        if result.confusion and len(result.labels) <= _MATRIX_CLASSES:
            classes = range(len(result.labels))
            matrix = [(f"{a} {result.labels[a]}", *(result.confusion[a, p] or "" for p in classes)) for a in classes]
            table(("Label \\ answer", *map(str, classes)), matrix)
        for name, share, (low, high) in result.headlines:
            say(f"{name} {share:.2%} (95% interval {low:.2%} to {high:.2%}) on {result.count} pictures")
    return int(bool(result.errors))
