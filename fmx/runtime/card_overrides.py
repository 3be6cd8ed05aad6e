"""Completing the card of someone else's ONNX file, or overriding parts of one."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from fmx.core.card import Card, Preprocessing
from fmx.core.errors import FmxError
from fmx.data.labels import Labels, check_label_count, read_labels
from fmx.runtime.model_file import ModelFile

# A whole recipe, or only the fields that differ from the model's own.
Recipe = Preprocessing | Mapping[str, Any]

ONE_SCORE = "gives one score, and fmx needs one per class; for a logit z, return torch.cat([0 * z, z], 1)"


def revised(known: Mapping[str, Any], changes: Recipe | None) -> Preprocessing:
    """Build a recipe from the fields that are known and the user's changes, or name the flags that are missing."""
    if isinstance(changes, Preprocessing):
        return changes
    given = {name: value for name, value in (changes or {}).items() if value is not None}
    if isinstance(given.get("size"), int):
        given["size"] = (given["size"],) * 2
    given |= {name: (given[name],) for name in ("mean", "std") if isinstance(given.get(name), int | float)}
    if "crop" in given:
        given.setdefault("resize", "short-side")
    if given.get("resize") == "stretch":
        given.setdefault("crop", 1.0)
    fields = {**known, **given}
    if missing := [f"--{name}" for name in ("size", "mean", "std") if name not in fields]:
        raise FmxError(
            f"nothing records how this model's pictures were prepared, and a guess would give wrong answers; "
            f"pass {', '.join(missing)} as in training (ToTensor alone is --mean 0 --std 1)"
        )
    fields.setdefault("channels", max(len(fields["mean"]), len(fields["std"])))
    try:
        return msgspec.convert(fields, Preprocessing)
    except msgspec.ValidationError as error:
        raise FmxError(f"bad preprocessing: {error}") from error


def complete_card(model: ModelFile, labels: Labels | None = None, preprocessing: Recipe | None = None) -> Card:
    """Give `model` a card that makes it a usable classifier, and return the card."""
    card, declared = model.card or Card(), model.declared_shape
    if len(declared) != 3 or declared[0] not in (1, 3, None) or len(model.declared_output) > 1:
        raise FmxError(
            f"{model.path} is not an image classifier: it must take NCHW pictures and give a score per class"
        )
    if model.declared_output == (1,):
        raise FmxError(f"{model.path} {ONE_SCORE}")
    if card.preprocessing:
        known = msgspec.structs.asdict(card.preprocessing)
    else:
        known = {"channels": declared[0] or 3} | ({} if None in declared[1:] else {"size": declared[1:]})
    if labels is not None:
        card = replace(card, labels=read_labels(labels), aliases={})
    problems = [] if card.labels else ["it has no labels, so pass --labels FILE"]
    try:
        recipe = revised(known, preprocessing)
    except FmxError as error:
        problems.append(str(error))
    if problems:
        raise FmxError(f"{model.path}{'' if model.card else ' has no fmx card'}: {'; and '.join(problems)}")
    if any(size not in (None, wanted) for size, wanted in zip(declared, recipe.shape, strict=True)):
        raise FmxError(f"{model.path} takes {declared}, but the preprocessing gives {recipe.shape}")
    if model.declared_output and isinstance(model.declared_output[0], int):
        check_label_count(card.labels, model.declared_output[0])
    model.card = replace(card, preprocessing=recipe)
    return model.card
