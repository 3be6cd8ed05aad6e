"""fmx train and fmx distill."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from fmx.cli import options
from fmx.cli.output import emit, optional, say, table
from fmx.cli.process import keep_freed_memory


def _settings(width: str, size: str, **more: options.Decorator) -> options.Decorator:
    return options.bundle(
        "settings",
        arch=click.option(
            "--arch",
            help="timm:NAME or torchvision:NAME to fine-tune; googlenet or resnet to train from scratch.  "
            "[default: a small pretrained network for colour photos, else googlenet]",
        ),
        pretrained=options.once("--pretrained", type=options.PATH, help="Weights to start from.  [default: download]"),
        **more,
        width=click.option(
            "--width",
            type=options.Number(0, 4, min_open=True),
            help=f"Scales the channels, from scratch.  [default: {width}]",
        ),
        size=click.option(
            "--size", type=click.IntRange(8, 1024), help=f"Side of the input, in pixels.  [default: {size}]"
        ),
        epochs=click.option("--epochs", type=options.ABOVE_ZERO, help="Passes over the data.  [default: 20]"),
        minutes=click.option(
            "--minutes",
            type=options.ABOVE_ZERO,
            help="Time budget. The schedule shortens to fit it.  [default: 8 for fine-tuning on up to 3,000 photos]",
        ),
        seed=click.option(
            "--seed", type=click.IntRange(0, 2**32), help="For the weights, the split and the order.  [default: 0]"
        ),
        flip=click.option(
            "--flip/--no-flip", default=None, help="Mirror pictures at random; wrong for text.  [default: flip]"
        ),
        grow=click.option(
            "--grow/--no-grow",
            default=None,
            help="Start with small pictures and a narrow network.  [default: on a CPU, from 112 pixels]",
        ),
        device=options.device,
        threads=options.threads,
    )


@click.command()
@options.data("what to train on.  [default: download Fashion-MNIST]")
@_settings(
    "1",
    "the pretrained weights' own, 224 for googlenet, 32 for resnet",
    channels=click.option("--channels", type=click.Choice([1, 3]), help="Grey or RGB.  [default: as the pictures are]"),
)
@options.labels
@options.output("artifacts/ARCH.pth; for photos with no --arch, artifacts/model.pth")
@options.as_json
def train(data: Path | None, settings: dict[str, Any], labels: Path | None, output: Path | None, as_json: bool) -> None:
    """Train a classifier. The same command resumes a run that was stopped."""
    from fmx.training import fitting
    from fmx.training.settings import TrainSettings

    keep_freed_memory()
    result = fitting.train(data, output, TrainSettings(**settings), labels)
    last = result.history[-1]
    if as_json:
        emit({"checkpoint": result.checkpoint, "curves": result.curves, **asdict(last)})
        return
    say(f"Validation top-1 {last.validation_top1:.2%} after {last.epoch:.3g} epochs and {last.minutes:.1f} minutes")
    say(f"Wrote {result.checkpoint} and {result.curves}. Export it with:")
    say(f"  fmx export {shlex.join(map(str, [result.checkpoint, *(['--data', data] if data else [])]))}")


@click.command()
@options.data("what to train on. A plain folder works too.", required=True)
@options.model
@_settings("0.5", "the pretrained weights' own, else 56")
@options.max_drop
@options.output("artifacts/student.onnx")
@options.as_json
def distill(
    data: Path, model: Path | None, settings: dict[str, Any], max_drop: float, output: Path | None, as_json: bool
) -> None:
    """Train a small network on a model's outputs, then export and optimize it."""
    from fmx.optimizer import distillation
    from fmx.training.settings import TrainSettings

    keep_freed_memory()
    result = distillation.distill(
        data, model, output or distillation.DEFAULT_STUDENT, TrainSettings(**settings), max_drop
    )
    if as_json:
        emit({"model": result.path, **asdict(result)})
        return
    rows = [
        (
            role,
            each.model,
            optional(each.top1, ".2%"),
            f"{each.agreement:.2%}",
            f"{each.p50_ms:.2f}",
            f"{each.size_bytes / 1e6:.2f}",
        )
        for role, each in (("Teacher", result.teacher), ("Student", result.student))
    ]
    table(("", "Model", "Top-1", "Agreement", "ms", "MB"), rows, 2)
    say(f"On {result.images} pictures that the student was not trained on. It is a different network. Run it with:")
    say(f"  fmx infer -m {shlex.quote(str(result.path))} image.png")
