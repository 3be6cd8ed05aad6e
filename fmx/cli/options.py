"""Options that several commands share, so that they agree on names and help."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)
POSITIVE = click.IntRange(min=1)
DEVICES = click.Choice(["auto", "cpu", "openvino", "cuda", "tensorrt"])
MAX_THREADS = 1024


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class Percent(Number):
    name = "percent"

    def __init__(self) -> None:
        super().__init__(0, 100)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if 0 < number < 1:
            self.fail(f"it is a percent, from 1 to 100; did you mean {100 * number:g}?", param, ctx)
        return number


class ReportPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        from fmx.data.folders import check_not_data

        check_not_data(value)
        return Path(value)


class Several(click.ParamType):
    """Values separated by commas."""

    def __init__(self, kind: click.ParamType, name: str) -> None:
        self._kind, self.name = kind, f"{name}[,{name}...]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        parts = value.replace(",", " ").split() if isinstance(value, str) else value
        if not parts:
            self.fail("it needs a value.", param, ctx)
        return tuple(self._kind.convert(part, param, ctx) for part in parts)


class Size(click.ParamType):
    name = "N|HxW"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        sides: list[Any] = re.split("[xX,\u00d7]", value)
        if len(sides) > 2:
            self.fail("give one side, or a height and a width.", param, ctx)
        return tuple(POSITIVE.convert(side, param, ctx) for side in sides)


def once(*names: str, default: str | None = None, **settings: Any) -> Decorator:
    """Make an option that may not be repeated: click would drop all but the last without a word."""

    def only(_: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(values) > 1:
            raise click.BadParameter(f"this command takes one, not {len(values)}.", param=option)
        return values[0] if values else default and Path(default)

    return click.option(*names, multiple=True, callback=only, **settings)


ABOVE_ZERO = Number(min=0, min_open=True)

model = once(
    "-m", "--model", type=PATH, help="Model file.  [default: artifacts/model.onnx, else the bundled edge model]"
)
exported_model = once(
    "-m", "--model", type=PATH, default="artifacts/model.onnx", help="Model file.  [default: artifacts/model.onnx]"
)
device = click.option(
    "--device", type=DEVICES, default="auto", show_default=True, help="Only auto falls back to the CPU."
)
threads = click.option(
    "--threads", type=click.IntRange(1, MAX_THREADS), help="CPU threads.  [default: the CPUs allowed]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines and nothing else.")
html = once("--html", type=ReportPath(), help="Also write an offline HTML report.")
labels = once("--labels", type=PATH, help="Class names in the model's order: a text, CSV or JSON file.")
task = click.option(
    "--task",
    type=click.Choice(["single-label", "multi-label"]),
    help="One class for each picture, or any number of tags.",
)
target = click.option(
    "--target",
    type=click.Choice(["cpu", "openvino", "arm", "cuda", "tensorrt"]),
    default="cpu",
    show_default=True,
    help="Where the file will run.",
)
max_drop = click.option(
    "--max-drop", type=Number(0, 100), default=0.5, show_default=True, help="Points of top-1 that may be lost."
)


def models(purpose: str) -> Decorator:
    return click.option(
        "-m",
        "--model",
        "models",
        type=PATH,
        multiple=True,
        callback=lambda _, __, paths: paths or (None,),
        help=f"Model file. {purpose}  [default: artifacts/model.onnx, else the bundled edge model]",
    )


def data(purpose: str, required: bool = False) -> Decorator:
    return once(
        "--data",
        type=PATH,
        required=required,
        help=f"Class folders, IDX files, or pictures with a labels.csv: {purpose}",
    )


def output(default: str) -> Decorator:
    return once("-o", "--output", type=PATH, help=f"File to write.  [default: {default}]")


def bundle(name: str, **options: Decorator) -> Decorator:
    """Add options, and pass those that were given to the command as one dictionary."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def bundled(**arguments: Any) -> Any:
            given = {key: value for key in options if (value := arguments.pop(key)) is not None}
            return command(**arguments, **{name: given})

        decorated: Callable[..., Any] = bundled
        for option in reversed(options.values()):
            decorated = option(decorated)
        return decorated

    return decorate


preprocessing = bundle(
    "preprocessing",
    size=click.option("--size", type=Size(), help="Side of the model's input in pixels, or its height and width."),
    mean=click.option("--mean", type=Several(click.FLOAT, "X"), help="Subtracted after scaling to 0..1."),
    std=click.option("--std", type=Several(click.FLOAT, "X"), help="Divided by, after the mean."),
    resize=click.option(
        "--resize", type=click.Choice(["stretch", "short-side"]), help="Stretch, or keep the aspect and crop."
    ),
    crop=click.option("--crop", type=Number(0.25, 1), help="Share of the resized side that the centre crop keeps."),
    filter=click.option(
        "--filter", type=click.Choice(["nearest", "bilinear", "bicubic", "lanczos"]), help="Resize filter."
    ),
    order=click.option("--order", type=click.Choice(["rgb", "bgr"]), help="The model's channel order."),
    layout=click.option("--layout", type=click.Choice(["nchw", "nhwc"]), help="Channels first, or last."),
)
