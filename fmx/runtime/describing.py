"""Completing a model file's card: from what someone else's file says about itself, and from the user's flags."""

import ast
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from fmx.core.card import Card, Preprocessing, Task
from fmx.core.errors import FmxError
from fmx.data.labels import ClassNames, Labels, check_label_count, names_in_json, read_labels
from fmx.data.recipes import BYTE_RANGE, SIGNED_RANGE, UNIT_RANGE, Recipe, as_flags, given_fields, revised
from fmx.runtime.model_file import ModelFile, row_width

_LABEL_KEYS = ("names", "labels", "classes", "class_names", "categories", "id2label")
# The values of ONNX's Image.NominalPixelRange.
_PIXEL_RANGES: dict[str, dict[str, Any]] = {
    "nominalrange_0_255": BYTE_RANGE,
    "normalized_0_1": UNIT_RANGE,
    "normalized_1_1": SIGNED_RANGE,
    "nominalrange_16_235": {"mean": (-16 / 219,), "std": (1 / 219,)},
}


def described(
    model: ModelFile, labels: Labels | None = None, preprocessing: Recipe | None = None, task: Task | None = None
) -> ModelFile:
    """Return the same file with a card that makes it a usable classifier."""
    if not model.card and model.input.name == "pixels" and model.path.with_name("card.json").exists():
        raise FmxError(
            f"{model.path} is part of a package, which runs without fmx; pass the file that it was made from"
        )
    card = model.card or Card()
    if labels is not None or not card.labels:
        names = _own_labels(model) if labels is None else read_labels(labels)
        card = replace(card, labels=names.labels, aliases=names.aliases)
    card = replace(card, task=task or card.task)
    model_with_labels = model.with_card(card)
    _check_output(model_with_labels, card)
    problems = [] if card.labels else ["it has no labels, so pass --labels FILE"]
    known = msgspec.structs.asdict(card.preprocessing) if card.preprocessing else _own_recipe(model)
    try:
        recipe = _recipe(model, known, given_fields(preprocessing))
    except FmxError as error:
        problems.append(str(error))
    if problems:
        raise FmxError(f"{model.path}{'' if model.card else ' has no fmx card'}: {'; and '.join(problems)}")
    declared = model.input.shape[1:]
    if any(size not in (None, wanted) for size, wanted in zip(declared, recipe.shape, strict=True)):
        raise FmxError(f"{model.path} takes {declared}, but the preprocessing gives {recipe.shape}; check --size")
    return model.with_card(replace(card, preprocessing=recipe, activation=model_with_labels.activation))


def _check_output(model: ModelFile, card: Card) -> None:
    output = model.output
    if not output.dtype.startswith("float"):
        raise FmxError(f"{model.path} gives no floating-point scores; export it with its logits as an output")
    if row_width(output) == 0:
        raise FmxError(f"{model.path} is not a classifier: it gives {output.shape[1:]}, not one score per class")
    if card.labels and (width := row_width(output)):
        check_label_count(card, width)


def _own_labels(model: ModelFile) -> ClassNames:
    """Tools write them as JSON, as a Python literal or with commas."""
    metadata = {key.lower(): value.strip() for key, value in model.header.metadata.items()}
    key = next((key for key in _LABEL_KEYS if metadata.get(key)), None)
    if key is None:
        return ClassNames((), {})
    text = metadata[key]
    if not text.startswith(("[", "{")):
        return read_labels([name.strip() for name in text.split("\n" if "\n" in text else ",")])
    try:
        return names_in_json(ast.literal_eval(text), f"{key!r} in {model.path}")
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise FmxError(f"cannot read the class names in {model.path}; pass --labels FILE") from error


def _own_recipe(model: ModelFile) -> dict[str, Any]:
    shape = model.input.shape[1:]
    if len(shape) != 3:
        raise FmxError(f"{model.path} takes {model.input.shape}, which is not a batch of pictures (NCHW or NHWC)")
    is_nhwc = shape[2] in (1, 3) and shape[0] not in (1, 3)
    channels, size = (shape[2], shape[:2]) if is_nhwc else (shape[0], shape[1:])
    known: dict[str, Any] = {"channels": channels or 3, "layout": "nhwc" if is_nhwc else "nchw"}
    if None not in size:
        known["size"] = size
    if _metadata(model, "Image.BitmapPixelFormat").startswith("bgr"):
        known["order"] = "bgr"
    if "ultralytics" in _metadata(model, "author") and _metadata(model, "task") == "classify":
        known |= {"resize": "short-side", **UNIT_RANGE}
    return known


def _recipe(model: ModelFile, known: dict[str, Any], given: dict[str, Any]) -> Preprocessing:
    """A file that declares its pixels' range normalises them itself."""
    declared = BYTE_RANGE if model.input.dtype == "uint8" else None
    declared = declared or _PIXEL_RANGES.get(_metadata(model, "Image.NominalPixelRange"))
    if declared is None:
        return revised(known, given)
    for name in given.keys() & declared.keys():
        if not any(np.allclose(given[name], each[name], rtol=1e-2) for each in (declared, UNIT_RANGE)):
            raise FmxError(f"it declares the range of its pixels, which is {as_flags(declared)}; drop --{name}")
    return revised(known, given | declared)


def _metadata(model: ModelFile, key: str) -> str:
    return next((value.lower() for name, value in model.header.metadata.items() if name.lower() == key.lower()), "")
