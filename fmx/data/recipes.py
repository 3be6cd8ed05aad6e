"""Building a preprocessing recipe from what is known and what the user gave."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from fmx.core.card import Preprocessing
from fmx.core.errors import FmxError, some

# A whole recipe, or only the fields that differ from the model's own.
Recipe = Preprocessing | Mapping[str, Any]

IMAGENET_COLOUR = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
UNIT_RANGE = {"mean": (0.0,), "std": (1.0,)}
SIGNED_RANGE = {"mean": (0.5,), "std": (0.5,)}
BYTE_RANGE = {"mean": (0.0,), "std": (1 / 255,)}

_LARGEST_MEAN, _LARGEST_STD = 1, 2  # that make sense for pixels from 0 to 1


def given_fields(recipe: Recipe | None) -> dict[str, Any]:
    """Return the fields that the user set, in the card's form."""
    fields = msgspec.structs.asdict(recipe) if isinstance(recipe, Preprocessing) else dict(recipe or {})
    if unknown := [name for name in fields if name not in Preprocessing.__struct_fields__]:
        raise FmxError(f"preprocessing has no {some(unknown)}; it has {', '.join(Preprocessing.__struct_fields__)}")
    given = {name: value for name, value in fields.items() if value is not None}
    for name in given.keys() & {"size", "mean", "std"}:
        given[name] = tuple(np.ravel(given[name]).tolist())
    if len(given.get("size", ())) == 1:
        given["size"] *= 2
    if "crop" in given:
        given.setdefault("resize", "short-side")
    if given.get("resize") == "stretch":
        given.setdefault("crop", 1.0)
    return given


def revised(known: Mapping[str, Any], changes: Recipe | None) -> Preprocessing:
    """Build a recipe from the fields that are known and the user's changes, or name the flags that are missing."""
    given = given_fields(changes)
    fields = {**known, **given}
    if missing := [f"--{name}" for name in ("size", "mean", "std") if name not in fields]:
        raise FmxError(
            f"nothing records how this model's pictures were prepared, and a guess would give wrong answers; "
            f"pass {', '.join(missing)} as in training (ToTensor alone is --mean 0 --std 1)"
        )
    fields.setdefault("channels", max(len(fields["mean"]), len(fields["std"])))
    try:
        recipe = msgspec.convert(fields, Preprocessing)
    except msgspec.ValidationError as error:
        raise FmxError(f"bad preprocessing: {error}") from error
    if given.keys() & {"mean", "std"}:
        _check_scale(recipe)
    return recipe


def as_flags(fields: Mapping[str, Any]) -> str:
    """Spell a recipe's fields as the command line takes them."""

    def spelt(name: str, value: Any) -> str:
        if name == "size":
            return str(value[0]) if value[0] == value[1] else f"{value[0]}x{value[1]}"
        return value if isinstance(value, str) else ",".join(f"{each:.6g}" for each in np.ravel(value))

    return " ".join(f"--{name} {spelt(name, value)}" for name, value in fields.items())


def _check_scale(recipe: Preprocessing) -> None:
    if max(map(abs, recipe.mean)) > _LARGEST_MEAN or max(recipe.std) > _LARGEST_STD:
        scaled = as_flags({"mean": np.divide(recipe.mean, 255), "std": np.divide(recipe.std, 255)})
        raise FmxError(f"the mean and deviation are on the 0..255 scale, and fmx takes them on 0..1; pass {scaled}")
