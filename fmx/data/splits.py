"""Telling a data set's training part from its test parts, by their names."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from fmx.core.errors import FmxError

Split = Literal["train", "test"]

_TRAIN = ("train", "training")
_TEST = ("t10k", "test", "testing", "val", "valid", "validation")  # in order of preference


def is_split_name(name: str) -> bool:
    return name.lower() in _TRAIN + _TEST


def has_both_splits(names: Iterable[str]) -> bool:
    lowered = {name.lower() for name in names}
    return bool(lowered.intersection(_TRAIN) and lowered.intersection(_TEST))


def split_in_file_name(name: str) -> str:
    return next((word for word in re.split(r"[\W_]+", name) if is_split_name(word)), "train")


def parts_for(split: Split, names: Iterable[str], root: Path) -> list[str]:
    """Return the parts that can serve as `split`, best first. A test part never stands in for the training one."""
    wanted = _TRAIN if split == "train" else _TEST + _TRAIN
    parts = sorted((name for name in names if name.lower() in wanted), key=lambda name: wanted.index(name.lower()))
    if not parts:
        raise FmxError(f"{root} has only a test split, which fmx never trains or calibrates on; add training images")
    return parts


def is_training_part(name: str) -> bool:
    return name.lower() in _TRAIN
