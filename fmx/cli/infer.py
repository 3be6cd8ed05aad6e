"""fmx infer."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from fmx.cli import options
from fmx.cli.output import emit, note, say
from fmx.core.errors import FmxError, some
from fmx.core.files import claim

if TYPE_CHECKING:
    from fmx.runtime.classifier import Outcome


@click.command()
@click.argument("paths", nargs=-1, required=True)
@options.model
@click.option("--top-k", type=options.POSITIVE, default=5, show_default=True, help="Classes to list for each picture.")
@options.once("--csv", type=options.ReportPath(), help="Also write the results as CSV.")
@click.option("--show-input", type=options.PATH, metavar="DIR", help="Save what the model saw, as PNG files.")
@click.option("--ray", metavar="ADDRESS", help="Score on a Ray cluster; 'local' starts one.")
@options.labels
@options.task
@options.preprocessing
@options.device
@options.threads
@options.as_json
def infer(
    paths: tuple[str, ...],
    model: Path | None,
    top_k: int,
    csv: Path | None,
    show_input: Path | None,
    ray: str | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Classify pictures, and folders of them."""
    from fmx.data.folders import find_images
    from fmx.reports.pictures import PictureFolder
    from fmx.reports.predictions_csv import csv_rows
    from fmx.runtime.classifier import Classifier

    if csv and show_input and os.path.realpath(csv) == os.path.realpath(show_input):
        raise FmxError(f"{csv} is both outputs; choose another path")
    if ray and show_input:
        raise click.UsageError("--show-input does not work with --ray.")
    classifier = Classifier(model, **(settings | {"device": "cpu"} if ray else settings))
    if csv:
        _check_sources(paths, csv)
    files: Iterable[str] = find_images(paths)
    if show_input:
        files = list(files)  # or it could find its own output
    if ray:
        from fmx.runtime.cluster import stream_on_ray

        outcomes = stream_on_ray(classifier, files, ray, top_k, settings["device"], settings["threads"] or 1)
    else:
        outcomes = classifier.stream(files, top_k)

    count = failed = reframed = 0
    with ExitStack() as stack:
        stack.enter_context(claim(csv, inputs=[classifier.model.path, settings["labels"], *paths]))
        add_row = stack.enter_context(csv_rows(csv, classifier.scoring.is_multi_label)) if csv else None
        stack.enter_context(closing(outcomes))
        seen = PictureFolder(show_input) if show_input else None
        for outcome in outcomes:
            count, failed, reframed = count + 1, failed + (outcome.prediction is None), reframed + outcome.reframed
            _print(outcome, as_json)
            if add_row:
                add_row(outcome)
            if seen and outcome.pixels is not None:
                seen.save(str(outcome.picture), outcome.pixels)
        if not count:
            raise FmxError(f"there are no pictures in {some(paths)}")
        if csv and failed == count:
            raise FmxError(f"no picture could be read, so {csv} was not written")
    if reframed:
        note(f"{reframed} picture(s) trimmed, centred and made light on black, as Fashion-MNIST was made")
    if failed and count > 1:
        note(f"{failed} of {count} pictures could not be read")
    return int(failed > 0)


def _check_sources(paths: tuple[str, ...], csv: Path) -> None:
    """A missing picture costs one row, but a mistyped folder would replace earlier results with too few."""
    from fmx.data.images import SUFFIXES

    for path in paths:
        if not os.path.exists(path) and Path(path).suffix.lower() not in SUFFIXES:
            raise FmxError(f"{path} does not exist, so {csv} was not written")


def _print(outcome: "Outcome", as_json: bool) -> None:
    best = outcome.prediction
    if as_json:
        emit({"path": outcome.picture, **(msgspec.to_builtins(best) if best else {"error": outcome.error})})
    elif best is None:
        note(f"error: {outcome.picture!s}: {outcome.error}")
    elif best.tags is not None:
        scores = ", ".join(f"{score.label} {score.confidence:.1%}" for score in best.top)
        say(f"{outcome.picture!s}: {', '.join(best.tags) or 'no tag'}  ({scores})")
    else:
        others = ", ".join(f"{score.label} {score.confidence:.1%}" for score in best.top[1:])
        say(f"{outcome.picture!s}: {best.label} {best.confidence:.1%}" + (f"  ({others})" if others else ""))
