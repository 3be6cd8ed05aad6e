"""Judging from a sample whether a candidate keeps top-1 within the budget. Everything is in points."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from fmx.runtime.classifier import probabilities
from fmx.runtime.evaluation import wilson_interval

_Z = 1.645  # one-sided 95%
_MEMORISED = 0.98
_UNSEEN_CHANGE = 30.0  # a sample with no changed answers is charged as if it had just missed one this costly


@dataclass(frozen=True)
class Loss:
    """A candidate against the original, on the same pictures."""

    images: int
    changed: float  # answers that differ
    # The original's confidence that is given up where answers differ. A calibrated model loses just this much
    # top-1, and the figure is far less noisy than a count of labels.
    expected: float
    expected_spread: float  # its deviation for one picture
    logit_error: float  # root mean square, in the gaps between the original's five likeliest classes
    original_top1: float | None = None
    drop: float | None = None  # measured with the labels
    drop_spread: float = 0.0

    @property
    def top1(self) -> float | None:
        return None if self.original_top1 is None or self.drop is None else self.original_top1 - self.drop


def measure_loss(original: np.ndarray, candidate: np.ndarray, targets: np.ndarray | None) -> Loss:
    before, confidence = original.argmax(1), _calibrated(original, targets)
    broken = ~np.isfinite(candidate).all(1)
    after = np.where(broken, original.argmin(1), candidate.argmax(1))
    given_up = 100 * (confidence.max(1) - confidence[np.arange(len(after)), after]).astype(float)
    shifts = np.take_along_axis(candidate - original, np.argsort(-original, axis=1)[:, :5], axis=1)
    error = float(np.sqrt(shifts.var(axis=1).mean()))
    common = len(after), 100 * float(np.mean(before != after)), float(given_up.mean()), float(given_up.std()), error
    if targets is None:
        return Loss(*common)
    lost = 100.0 * (before == targets) - 100.0 * (after == targets)
    return Loss(*common, 100 * float(np.mean(before == targets)), float(lost.mean()), float(lost.std()))


def _calibrated(scores: np.ndarray, targets: np.ndarray | None) -> np.ndarray:
    """Return probabilities at the temperature that fits the labels: label smoothing alone skews them severalfold."""
    logs = np.log(probabilities(scores).clip(1e-30))
    if targets is None:
        return np.exp(logs)

    def surprise(sharpness: float) -> float:
        return float(-log_softmax(sharpness * logs, axis=1)[np.arange(len(logs)), targets].mean())

    return softmax(minimize_scalar(surprise, bounds=(0.5, 4), options={"xatol": 0.02}).x * logs, axis=1)


def charge(loss: Loss, pruned: bool) -> float:
    """Return what the budget is charged: the loss, plus an allowance for sampling error.

    Rounding adds noise that no picture was fitted to, so it is allowed one standard error. Pruning is fitted, and
    is pushed to the edge of the budget, so it is charged its 95% upper bound.
    """
    if loss.drop is None:
        return _changed_bound(loss.changed, loss.images, _Z if pruned else 1.0)
    if not pruned:
        error = math.hypot(loss.expected_spread / math.sqrt(loss.images), _UNSEEN_CHANGE / loss.images)
        return max(loss.drop, loss.expected + error)
    return _pruned_bound(loss, loss.drop, loss.images)


def forecast(loss: Loss, pruned: bool, images: int) -> float:
    """Predict `charge` on that many other pictures, leaving out the noisy count of labels."""
    if loss.drop is None:
        return _changed_bound(loss.changed, images, _Z if pruned else 1.0)
    return _pruned_bound(loss, loss.expected, images) if pruned else loss.expected


def images_to_confirm(budget: float) -> int:
    """Return how many pictures it takes to confirm a pruned model that spends a third of the budget."""
    share = max(budget, 1e-3) / 100
    return math.ceil(_Z**2 * share / (2 * share / 3) ** 2 / 100) * 100 + 100


def _changed_bound(changed: float, images: int, z: float) -> float:
    return 100 * wilson_interval(changed / 100, images, z)[1]


def _pruned_bound(loss: Loss, drop: float, images: int) -> float:
    # The second term keeps a sample with no losses from proving that there are none.
    counted = drop + _Z * math.hypot(loss.drop_spread / math.sqrt(images), 100 * _Z / images)
    bound = max(counted, loss.expected + _Z * loss.expected_spread / math.sqrt(images))
    # A model is unduly sure of pictures that it has memorised, so fewer of its answers change there.
    return bound * (2 if (loss.original_top1 or 0) >= 100 * _MEMORISED else 1)


def hardest_hit_class(
    original: np.ndarray, candidate: np.ndarray, targets: np.ndarray | None
) -> tuple[int, float] | None:
    """Return the class that bears most of the loss, and its own drop, if it does so beyond chance."""
    truth = original.argmax(1) if targets is None else targets
    lost = (original.argmax(1) == truth).astype(int) - (candidate.argmax(1) == truth)
    net = np.bincount(truth, lost)
    worst = int(net.argmax())
    if net[worst] <= net.clip(0).sum() / 2 or net[worst] <= 2 * math.sqrt(np.abs(lost[truth == worst]).sum()):
        return None
    return worst, 100 * float(lost[truth == worst].mean())
