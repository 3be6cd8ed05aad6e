"""What torchvision's and timm's networks have in common."""

import difflib
from collections.abc import Sequence
from typing import Any

from timm.data import ImageNetInfo

from fmx.core.errors import FmxError, first_line, some
from fmx.data.labels import ClassNames


def imagenet_names(subset: str = "imagenet-1k") -> ClassNames:
    info = ImageNetInfo(subset)
    labels = tuple(info.index_to_description(index) for index in range(info.num_classes()))
    return ClassNames(labels, {wordnet_id: index for index, wordnet_id in enumerate(info.label_names())})


def colour_fields(channels: int, mean: Sequence[float], std: Sequence[float]) -> dict[str, Any]:
    """ImageNet's statistics say nothing about a model with other channels, so those are left to the user."""
    return {"channels": channels} | ({"mean": tuple(mean), "std": tuple(std)} if channels == len(mean) else {})


def check_name(library: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known)
        raise FmxError(f"{library} has no model {name!r}" + (f"; did you mean {some(close)}?" if close else ""))


class DownloadError(FmxError):
    def __init__(self, name: str, error: Exception) -> None:
        self.cause = f"cannot get pretrained weights for {name} ({first_line(error)})"
        super().__init__(f"{self.cause}; pass a checkpoint")
