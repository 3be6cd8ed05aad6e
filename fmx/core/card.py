"""The model card: what a model file knows about itself."""

import math
from typing import Annotated, Any, Literal

import msgspec

from fmx.core.errors import FmxError

CARD_KEY = "fmx"
CARD_VERSION = 1
MAX_SIDE = 4096

Filter = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["cpu", "cuda", "tensorrt"]


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    """How a picture becomes the model's input. docs/model-file.md defines each field."""

    channels: int
    size: tuple[int, int]
    resize: Literal["stretch", "short-side"] = "stretch"
    crop: float = 1.0
    filter: Filter = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    background: Annotated[int, msgspec.Meta(ge=0, le=255)] = 255
    garment: bool = False

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise FmxError(f"pictures have 1 or 3 channels, but the model takes {self.channels}")
        if not all(1 <= side <= MAX_SIDE for side in self.size):
            raise FmxError(f"size must be from 1 to {MAX_SIDE}, not {self.size}")
        if not 0.25 <= self.crop <= 1:
            raise FmxError(f"crop must be from 0.25 to 1, not {self.crop}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise FmxError(f"{name} needs one finite number, or one for each of {self.channels} channel(s)")
        if min(self.std) <= 0:
            raise FmxError("std must be above 0")

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.channels, *self.size)

    def __str__(self) -> str:
        return (
            f"{'x'.join(map(str, self.shape))}, {self.resize} {self.filter}, crop {self.crop:g}, "
            f"mean {','.join(f'{v:g}' for v in self.mean)}, std {','.join(f'{v:g}' for v in self.std)}"
            + (", garment framing" if self.garment else "")
        )


class Source(msgspec.Struct, frozen=True, kw_only=True):
    """The PyTorch model that a file came from."""

    architecture: str = ""
    options: dict[str, bool | int | float] = {}
    sha256: str = ""


class Card(msgspec.Struct, frozen=True, kw_only=True):
    version: int = CARD_VERSION
    labels: tuple[str, ...] = ()
    aliases: dict[str, int] = {}  # other names for classes, such as WordNet ids
    preprocessing: Preprocessing | None = None
    source: Source = Source()
    precision: Precision = "fp32"
    target: Target = "cpu"
    steps: tuple[str, ...] = ()
    measured: dict[str, Any] = {}

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class _Versioned(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


def parse_card(text: str) -> Card:
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version > CARD_VERSION:
            raise FmxError(f"its card has version {version}, and this fmx reads up to {CARD_VERSION}; upgrade fmx")
        return msgspec.json.decode(text, type=Card)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise FmxError(f"its card is damaged ({error})") from error
