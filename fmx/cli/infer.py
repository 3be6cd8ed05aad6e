"""fmx infer."""

import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from fmx.cli import options
from fmx.cli.output import emit, say
from fmx.cli.process import Terminated
from fmx.core.errors import FmxError, some
from fmx.core.files import claim
from fmx.core.progress import note
from fmx.data.video_names import Source, is_video, source_name
from fmx.reports.text import headline

if TYPE_CHECKING:
    from fmx.runtime.classifier import Classifier, Outcome

_TOP_K = 5

_outputs = options.bundle(
    "outputs",
    csv=options.once("--csv", type=options.ReportPath(), help="Also write the results as CSV."),
    show_input=options.once(
        "--show-input", type=options.PATH, metavar="DIR", help="Save what the model saw, as PNG files."
    ),
    explain=options.once(
        "--explain", type=options.PATH, metavar="DIR", help="Save a heat map of what each answer rests on."
    ),
    save_video=options.once("--save-video", type=options.PATH, help="Write the video with its labels drawn on."),
)


@click.command()
@click.argument("paths", nargs=-1)
@options.model
@click.option(
    "--top-k", type=options.POSITIVE, help=f"Classes to list for each picture.  [default: {_TOP_K}; 1 in CSV]"
)
@click.option("--camera", type=click.IntRange(min=0), metavar="N", help="Read this camera, until Ctrl-C.")
@click.option("--every", type=options.POSITIVE, default=1, metavar="N", help="Of a video, take one frame in N.")
@_outputs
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
    top_k: int | None,
    camera: int | None,
    every: int,
    outputs: dict[str, Path],
    ray: str | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Classify pictures, folders of them, video files and streams' URLs."""
    from fmx.data.folders import find_images
    from fmx.runtime.classifier import Classifier

    sources: list[Source] = [*paths, *([] if camera is None else [camera])]
    _check(sources, outputs, every, ray)
    classifier = Classifier(model, **(settings | {"device": "cpu"} if ray else settings))
    if ray:
        from fmx.runtime.cluster import stream_on_ray

        threads = settings["threads"] or 1
        named = stream_on_ray(classifier, find_images(paths), ray, top_k or _TOP_K, settings["device"], threads)
        outcomes = ((str(each.picture), each) for each in named)
    else:
        outcomes = _outcomes(
            classifier, sources, top_k or _TOP_K, every, is_listed_first=bool(outputs.keys() - {"csv"})
        )

    count = failed = reframed = 0
    csv, has_video, ending = outputs.get("csv"), any(map(is_video, sources)), None
    with ExitStack() as stack:
        stack.enter_context(
            claim(csv, outputs.get("save_video"), inputs=[classifier.model.path, settings["labels"], *paths])
        )
        writers = list(_writers(stack, classifier, outputs, top_k or 1, has_video))
        try:
            for name, outcome in stack.enter_context(closing(outcomes)):
                count, failed, reframed = count + 1, failed + (outcome.prediction is None), reframed + outcome.reframed
                _print(name, outcome, as_json)
                for write in writers:
                    write(name, outcome)
        except (FmxError, KeyboardInterrupt, Terminated) as error:
            if not has_video or failed == count:
                raise
            ending = error  # a camera's frames cannot be had again, so the files keep what there is
        if not count:
            raise FmxError(f"there are no pictures in {some(paths)}")
        if csv and failed == count:
            raise FmxError(f"no picture could be read, so {csv} was not written")
    if ending:
        raise ending
    if reframed:
        note(f"{reframed} picture(s) trimmed, centred and made light on black, as Fashion-MNIST was made")
    if failed and count > 1:
        note(f"{failed} of {count} pictures could not be read")
    return int(failed > 0)


def _check(sources: list[Source], outputs: dict[str, Path], every: int, ray: str | None) -> None:
    from fmx.data.images import SUFFIXES

    videos = list(filter(is_video, sources))
    if not sources:
        raise click.UsageError("Name a picture, a folder or a video, or pass --camera.")
    if models := [each for each in map(str, sources) if each.endswith(".onnx") and not os.path.isdir(each)]:
        raise click.UsageError(f"{models[0]} is a model; pass it with -m.")
    if ray and (videos or outputs.keys() - {"csv"}):
        raise click.UsageError("--ray takes pictures, and no output but --csv: not --show-input or --explain.")
    if every > 1 and not videos:
        raise click.UsageError("--every is for video.")
    if "save_video" in outputs and (len(sources), len(videos)) != (1, 1):
        raise click.UsageError("--save-video needs one video, stream or camera, and no pictures.")
    if len({os.path.realpath(path) for path in outputs.values()}) < len(outputs):
        raise FmxError(f"one path is both outputs, of {some(map(str, outputs.values()))}; choose another path")
    # A missing picture costs one row, but a mistyped folder would replace earlier results with too few.
    for path in (str(each) for each in sources if "csv" in outputs and not is_video(each)):
        if not os.path.exists(path) and Path(path).suffix.lower() not in SUFFIXES:
            raise FmxError(f"{path} does not exist, so {outputs['csv']} was not written")


def _outcomes(
    classifier: "Classifier", sources: list[Source], top_k: int, every: int, is_listed_first: bool
) -> Generator[tuple[str, "Outcome"], None, None]:
    """Yield each outcome with its source's name. A search that is not done first could find the command's output."""
    from fmx.data.folders import find_images
    from fmx.data.picture_streams import Taken

    for are_videos, group in groupby(sources, is_video):
        if are_videos:
            from fmx.runtime.video_stream import infer_video

            for source in group:
                with closing(infer_video(source, classifier, top_k, every)) as frames:
                    yield from ((source_name(source), each) for each in frames)
        else:
            files = find_images(map(str, group))
            pictures = (Taken(path, path) for path in (list(files) if is_listed_first else files))
            with closing(classifier.outcomes(pictures, top_k)) as answered:
                yield from ((str(each.picture), each) for each in answered)


def _writers(
    stack: ExitStack, classifier: "Classifier", outputs: dict[str, Path], top_k: int, has_video: bool
) -> Iterator[Callable[[str, "Outcome"], None]]:
    if "csv" in outputs:
        from fmx.reports.csv_files import prediction_rows

        yield stack.enter_context(prediction_rows(outputs["csv"], classifier, top_k, has_video))
    if "save_video" in outputs:
        from fmx.reports.labelled_video import labelled_video

        add_frame = stack.enter_context(labelled_video(outputs["save_video"]))
        yield lambda _, outcome: add_frame(outcome)
    if "show_input" in outputs:
        from fmx.reports.pictures import saving_inputs

        yield saving_inputs(outputs["show_input"])
    if "explain" in outputs:
        from fmx.reports.pictures import saving_heat_maps

        yield saving_heat_maps(outputs["explain"], classifier)


def _print(name: str, outcome: "Outcome", as_json: bool) -> None:
    best, is_frame = outcome.prediction, outcome.frame is not None
    place = f"{name}, frame {outcome.frame} at {outcome.seconds:.2f} s" if is_frame else name
    if as_json:
        moment = {"frame": outcome.frame, "seconds": outcome.seconds} if is_frame else {}
        emit({"path": name, **moment, **(msgspec.to_builtins(best) if best else {"error": outcome.error})})
    elif best is None:
        note(f"error: {place}: {outcome.error}")
    else:
        others = ", ".join([f"{each.label} {each.confidence:.1%}" for each in best.top[best.tags is None :]])
        say(f"{place}: {headline(best)}" + (f"  ({others})" if others else ""))
    if is_frame:
        sys.stdout.flush()  # whatever reads the pipe wants each frame now
