"""Catching preprocessing, a size or a class order that does not fit the weights, by trying the likely others."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from scipy.optimize import linear_sum_assignment

from fmx.core.card import Card, Preprocessing
from fmx.core.errors import FmxError, some
from fmx.core.statistics import is_clearly_more
from fmx.data.datasets import Dataset
from fmx.data.recipes import BYTE_RANGE, IMAGENET_COLOUR, SIGNED_RANGE, UNIT_RANGE, as_flags
from fmx.models.architectures import Loaded
from fmx.runtime.scoring import Scoring, agree

Change = dict[str, Any]

_COLOURS: tuple[Change, ...] = (
    IMAGENET_COLOUR, UNIT_RANGE, SIGNED_RANGE, BYTE_RANGE,
    {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.2435, 0.2616)},  # CIFAR-10
    {"mean": (0.1307,), "std": (0.3081,)},  # MNIST
    {"mean": (0.286,), "std": (0.353,)},  # Fashion-MNIST
)  # fmt: skip
_SIDES = (28, 32, 48, 64, 96, 128, 160, 224, 299, 384)
_FRAMINGS: tuple[Change, ...] = ({"resize": "stretch", "crop": 1.0}, {"resize": "short-side", "crop": 0.875})
# Each round keeps the few most promising changes, and gives them more pictures: count, least z-score, survivors.
_ROUNDS = ((40, -0.5, 3), (240, 1.0, 2), (1000, 2.5, 1))
# The gain in top-1 that makes a change clearly better. A network can gain a little from pictures that are larger or
# cropped otherwise than in training, and a user may choose a smaller size for speed.
_LEAST_GAIN, _LEAST_GAIN_IN_SHAPE, _LEAST_GAIN_IN_CHOSEN_SHAPE = 0.015, 0.03, 0.1
_SHAPE_FIELDS = frozenset({"size", "resize", "crop"})
_BATCH = 8


class Examiner:
    """Runs the PyTorch module, which unlike the file can take other sizes."""

    def __init__(self, loaded: Loaded, scoring: Scoring, pictures: Dataset) -> None:
        assert loaded.card.preprocessing is not None and pictures.targets is not None
        self._loaded, self._scoring, self._recipe = loaded, scoring, loaded.card.preprocessing
        self._pictures, self._targets = pictures, pictures.targets
        self._logits: dict[Preprocessing, np.ndarray] = {}

    def check(self) -> None:
        """Raise an error that names the better reading, if there clearly is one."""
        self._check_class_order(self._loaded.card)
        best = self._recipe
        changes: Change = {}
        for _ in range(3):  # size, colour and channel order can all be wrong at once
            if not (change := self._best_change(best)):
                break
            best, changes = replace(best, **change), changes | change
        if changes:
            before, after = (self._right(recipe, len(self._pictures)).mean() for recipe in (self._recipe, best))
            replaced = {name: getattr(self._recipe, name) for name in changes}
            source = "given" if changes.keys() & self._loaded.given else "assumed"
            raise FmxError(
                f"the {source} {as_flags(replaced)} does not fit these weights: top-1 is {before:.1%} on "
                f"{len(self._pictures)} pictures of {self._pictures.origin}, but {after:.1%} with {as_flags(changes)}; "
                "pass that, or what training used"
            )

    def _check_class_order(self, card: Card) -> None:
        """Learn a better order from half of the pictures, and judge it on the others: any order can be fitted."""
        if self._scoring.is_multi_label:
            return
        count = min(len(self._pictures), max(_ROUNDS[1][0], 20 * len(card.labels)))
        answers, targets = self._scoring.answers(self._run(self._recipe, count)), self._targets[:count]
        met = np.union1d(answers, targets)
        confusion = 0.5 * np.eye(len(met))  # a class stays where it is, unless the pictures say otherwise
        np.add.at(confusion, (np.searchsorted(met, answers[::2]), np.searchsorted(met, targets[::2])), 1)
        order = np.arange(len(card.labels))
        order[met] = met[linear_sum_assignment(confusion, maximize=True)[1]]
        right, reordered = answers == targets, order[answers] == targets
        won, lost = (reordered & ~right)[1::2].sum(), (right & ~reordered)[1::2].sum()
        if is_clearly_more(won, lost, z=2.5) and reordered.mean() > 0.5:
            source = "assumed " if "labels" in self._loaded.assumed else ""
            raise FmxError(
                f"the {source}order of the labels does not fit these weights: top-1 is {right.mean():.1%} on {count} "
                f"pictures, but {reordered.mean():.1%} in the order {some((card.labels[n] for n in order), 30)}; "
                "pass that with --labels"
            )

    def _best_change(self, current: Preprocessing) -> Change | None:
        changes = [change for change in self._changes(current) if replace(current, **change) != current]
        changes = [change for change in changes if self._accepts(replace(current, **change))]
        for count, least_z, survivors in _ROUNDS:
            scored = [(self._advantage(replace(current, **change), current, count), change) for change in changes]
            scored.sort(key=lambda pair: -pair[0].mean())
            changes = [change for gains, change in scored if _z_score(gains) > least_z][:survivors]
        for change in changes:
            before, after = (self._right(recipe, count) for recipe in (current, replace(current, **change)))
            is_clear = is_clearly_more((after & ~before).sum(), (before & ~after).sum(), z=2)
            if is_clear and after.mean() - before.mean() >= self._least_gain(change):
                return change
        return None

    def _changes(self, current: Preprocessing) -> Iterator[Change]:
        """Yield the usual alternatives to each field that the weights' own file does not state."""
        doubtful = self._loaded.assumed | self._loaded.given
        if doubtful & {"mean", "std"}:
            yield from (
                each for each in _COLOURS if len(each["mean"]) == current.channels or each["mean"][0] in (0, 0.5)
            )
            if current.channels == 3:
                yield {"order": "bgr" if current.order == "rgb" else "rgb"}
        if "size" in doubtful:
            yield from ({"size": (side, side)} for side in _SIDES if side <= max(224, 1.8 * max(current.size)))
        if doubtful & {"resize", "crop"}:
            yield from _FRAMINGS

    def _least_gain(self, change: Change) -> float:
        if not change.keys() & _SHAPE_FIELDS:
            return _LEAST_GAIN
        return _LEAST_GAIN_IN_CHOSEN_SHAPE if change.keys() & self._loaded.given else _LEAST_GAIN_IN_SHAPE

    def _accepts(self, recipe: Preprocessing) -> bool:
        try:
            return self._run(recipe, 1).shape[1] == len(self._loaded.card.labels)
        except Exception:  # a network that needs one size says so in any way
            return False

    def _advantage(self, recipe: Preprocessing, rival: Preprocessing, count: int) -> np.ndarray:
        """Return each picture's gain in Brier score, which tells recipes apart on fewer pictures than top-1 does."""
        return self._brier(rival, count) - self._brier(recipe, count)

    def _brier(self, recipe: Preprocessing, count: int) -> np.ndarray:
        errors, targets = self._scoring.probabilities(self._run(recipe, count)), self._targets[:count]
        if targets.ndim == 1:
            errors[np.arange(len(targets)), targets] -= 1
        return np.square(errors if targets.ndim == 1 else errors - targets).sum(axis=1)

    def _right(self, recipe: Preprocessing, count: int) -> np.ndarray:
        return agree(self._scoring.answers(self._run(recipe, count)), self._targets[:count])

    def _run(self, recipe: Preprocessing, count: int) -> np.ndarray:
        """Return the logits of the first pictures, running only those that are new."""
        parts = [self._logits[recipe]] if recipe in self._logits else []
        for batch in self._pictures.select(slice(sum(map(len, parts)), count)).batches(_BATCH):
            with torch.no_grad():
                outputs = self._loaded.module(torch.from_numpy(batch.tensor(recipe))).numpy()
            parts.append(np.nan_to_num(self._scoring.logits(outputs.reshape(len(batch), -1))))
        self._logits[recipe] = np.concatenate(parts)
        return self._logits[recipe][:count]


def _z_score(values: np.ndarray) -> float:
    return float(values.mean() * np.sqrt(len(values)) / (values.std() + 1e-12))
