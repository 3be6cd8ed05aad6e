"""What training scripts save beside the weights: class names, and the arguments of the run."""

import contextlib
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from fmx.core.card import Filter
from fmx.core.errors import FmxError
from fmx.data.labels import ClassNames, names_in_json

Settings = dict[str, Any]

_HOLDERS = (
    "args",
    "hyper_parameters",
    "datamodule_hyper_parameters",
    "hparams",
    "config",
    "cfg",
    "meta",
    "dataset_meta",
    "metadata",
)
_LABEL_KEYS = (
    "class_to_idx", "idx_to_class", "id2label", "label2id", "classes", "class_names", "classnames", "label_names",
    "labels", "names", "categories",
)  # fmt: skip
_SIZE_KEYS = ("input_size", "img_size", "image_size", "val_crop_size")


def saved_settings(content: object) -> Settings:
    """Gather the values that are set, at the top and in the usual places below it."""
    fields = vars(content) if isinstance(content, Namespace) else content
    if not isinstance(fields, Mapping):
        return {}
    settings: Settings = {}
    for holder in _HOLDERS:
        settings |= saved_settings(fields.get(holder))
    return {key: value for key, value in fields.items() if isinstance(key, str) and value is not None} | settings


def saved_labels(settings: Settings) -> ClassNames | None:
    by_key = {key.lower(): value for key, value in settings.items()}
    for key in _LABEL_KEYS:
        value = by_key.get(key)
        with contextlib.suppress(FmxError):  # such a key may also hold a count or a path
            names = names_in_json(value.tolist() if isinstance(value, np.ndarray) else value, key)
            if names.labels:
                return names
    return None


def saved_recipe(settings: Settings) -> dict[str, Any]:
    """Read the preprocessing under the names that timm's and torchvision's scripts give it."""
    recipe: dict[str, Any] = {name: numbers for name in ("mean", "std") if (numbers := _numbers(settings.get(name)))}
    if size := next(filter(None, (_numbers(settings.get(key)) for key in _SIZE_KEYS)), None):
        recipe["size"] = tuple(map(int, size * 2))[-2:]
        if resized := _numbers(settings.get("val_resize_size")):
            recipe |= {"resize": "short-side", "crop": min(1.0, size[-1] / resized[0])}
    if crop := _numbers(settings.get("crop_pct")):
        recipe |= {"resize": "short-side", "crop": min(1.0, crop[0])}
    if settings.get("interpolation") in get_args(Filter):
        recipe["filter"] = settings["interpolation"]
    return recipe


def timm_name(settings: Settings) -> str | None:
    """Return the network's name, if timm's own script saved this."""
    name = settings.get("model")
    return (
        name if isinstance(name, str) and "arch" in settings and not {"gpu", "val_crop_size"} & set(settings) else None
    )


def torchvision_name(settings: Settings) -> str | None:
    """Return the network's name, if torchvision's reference script saved this."""
    name = settings.get("model")
    return name if isinstance(name, str) and "val_crop_size" in settings else None


def _numbers(value: Any) -> tuple[float, ...]:
    try:
        numbers = np.asarray(() if value is None else value, float).ravel()
    except (TypeError, ValueError):
        return ()
    return tuple(numbers.tolist()) if len(numbers) <= 3 else ()
