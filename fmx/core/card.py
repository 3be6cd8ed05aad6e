"""The model card: what a model file knows about itself."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

import msgspec

from fmx.core.errors import FmxError

CARD_KEY = "fmx"
CARD_VERSION = 2
MAX_SIDE = 4096

Filter = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Resize = Literal["stretch", "short-side"]
Order = Literal["rgb", "bgr"]
Layout = Literal["nchw", "nhwc"]
Task = Literal["single-label", "multi-label"]
Activation = Literal["none", "softmax", "log-softmax", "sigmoid"]
Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["cpu", "openvino", "arm", "cuda", "tensorrt"]


def check_choice(name: str, value: object, choices: Any) -> None:
    """Python does not check a `Literal`, and a mistyped value would make a card that cannot be read back."""
    if value not in get_args(choices):
        raise FmxError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    """How a picture becomes the model's input. docs/model-file.md defines each field."""

    channels: int
    size: tuple[int, int]
    resize: Resize = "stretch"
    crop: float = 1.0
    crop_rounds_down: bool = False  # its offset, as in transformers; torchvision and timm round to the nearest
    filter: Filter = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    background: int = 255
    garment: bool = False
    order: Order = "rgb"
    layout: Layout = "nchw"

    def __post_init__(self) -> None:
        for name, choices in (("resize", Resize), ("filter", Filter), ("order", Order), ("layout", Layout)):
            check_choice(name, getattr(self, name), choices)
        for name in ("size", "mean", "std"):
            if not isinstance(getattr(self, name), Sequence):
                raise FmxError(f"{name} must be a tuple of numbers, not {getattr(self, name)!r}")
        if self.background not in range(256):
            raise FmxError(f"background must be a grey level from 0 to 255, not {self.background!r}")
        if self.channels not in (1, 3):
            raise FmxError(f"pictures have 1 or 3 channels, but the model takes {self.channels}")
        if len(self.size) != 2 or not all(1 <= side <= MAX_SIDE for side in self.size):
            raise FmxError(f"size must be a height and a width from 1 to {MAX_SIDE}, not {self.size}")
        if not 0.25 <= self.crop <= 1:
            raise FmxError(f"crop must be from 0.25 to 1, not {self.crop}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise FmxError(f"{name} needs one finite number, or one for each of {self.channels} channel(s)")
        if min(self.std) <= 0:
            raise FmxError("std must be above 0")

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the model's input, without the batch."""
        return (self.channels, *self.size) if self.layout == "nchw" else (*self.size, self.channels)

    @property
    def uncropped_size(self) -> tuple[int, int]:
        return int(self.size[0] / self.crop + 1e-6), int(self.size[1] / self.crop + 1e-6)

    def __str__(self) -> str:
        return (
            f"{'x'.join(map(str, self.shape))}, {self.resize} {self.filter}, crop {self.crop:g}, "
            f"mean {','.join(f'{v:g}' for v in self.mean)}, std {','.join(f'{v:g}' for v in self.std)}"
            + (", BGR" if self.order == "bgr" else "")
            + (", garment framing" if self.garment else "")
        )


class Source(msgspec.Struct, frozen=True, kw_only=True):
    """The PyTorch model that a file came from."""

    architecture: str = ""
    options: dict[str, bool | int | float] = {}
    sha256: str = ""


class SecondStage(msgspec.Struct, frozen=True, kw_only=True):
    """A second network in the file, for the close calls of the first."""

    margin: float  # the lead, in logits, under which a picture goes on
    share: float  # of the pictures that did, when it was confirmed


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    temperature: Annotated[float, msgspec.Meta(gt=0)]  # the logits are divided by it, to give confidences
    keep: float  # the percent of its own pictures that the file's `unknown` output was set to accept


class Card(msgspec.Struct, frozen=True, kw_only=True):
    version: int = CARD_VERSION
    labels: tuple[str, ...] = ()
    aliases: dict[str, int] = {}  # other names for classes, such as WordNet ids
    preprocessing: Preprocessing | None = None
    task: Task = "single-label"
    activation: Activation | None = None  # what the graph's last operator did; version 1 does not say
    source: Source = Source()
    precision: Precision = "fp32"
    target: Target = "cpu"
    approximate: bool = False  # whether it only imitates its source, by more than rounding
    second_stage: SecondStage | None = None
    calibration: Calibration | None = None
    steps: tuple[str, ...] = ()
    measured: dict[str, Any] = {}

    def __post_init__(self) -> None:
        check_choice("task", self.task, Task)
        check_choice("target", self.target, Target)
        for label in self.labels:
            if label != label.encode(errors="replace").decode():
                raise FmxError(f"the class name {label!r} is not UTF-8; rename it")

    def to_json(self) -> str:
        return msgspec.json.encode(msgspec.structs.replace(self, version=CARD_VERSION)).decode()


class _Versioned(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


def _from_version_1(card: Card) -> Card:
    """Version 1 records pruning only among its steps."""
    return msgspec.structs.replace(card, approximate=any(step.startswith("prune") for step in card.steps))


def parse_card(text: str) -> Card:
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version > CARD_VERSION:
            raise FmxError(f"its card has version {version}, and this fmx reads up to {CARD_VERSION}; upgrade fmx")
        card = msgspec.json.decode(text, type=Card)
        return _from_version_1(card) if version == 1 else card
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise FmxError(f"its card is damaged ({error})") from error
