"""Judging from a sample whether a candidate keeps top-1 within the budget. Everything is in points."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from fmx.runtime.classifier import probabilities
from fmx.runtime.evaluation import wilson_interval

_Z = 1.645  # one-sided 95%
_MEMORISED = 0.98
_UNSEEN_CHANGE = 30.0  # a sample with no losses is charged as if it had just missed one this costly
_TEST_SET = 10_000  # the pictures on which a user might check the budget
# Near a decision boundary, margins are spread evenly. Noise of variance v then costs v/8 of top-1 per unit of their
# density, and v/6 of Brier score.
_POINTS_PER_BRIER = 100 * 6 / 8


@dataclass(frozen=True)
class Loss:
    """A candidate against the original, on the same pictures. Spreads are deviations for one picture.

    Few answers change, so counting them is noisy. Brier scores estimate the same drop from every picture.
    """

    images: int
    changed: float  # answers that differ
    expected: float  # from the Brier score, if the original's confidences were the truth
    expected_spread: float
    logit_error: float  # root mean square, in the gaps between the original's five likeliest classes
    original_top1: float | None = None
    drop: float | None = None  # counted with the labels
    drop_spread: float = 0.0
    smoothed: float = 0.0  # from the Brier score against the labels
    smoothed_spread: float = 0.0

    @property
    def estimate(self) -> float:
        """Confidences alone miss what an undertrained model knows but undervalues, so the labels can raise this."""
        return max(self.expected, self.smoothed)

    @property
    def top1(self) -> float | None:
        return None if self.original_top1 is None or self.drop is None else self.original_top1 - self.drop


def measure_loss(original: np.ndarray, candidate: np.ndarray, targets: np.ndarray | None) -> Loss:
    shifts = np.take_along_axis(candidate - original, np.argsort(-original, axis=1)[:, :5], axis=1)
    error = float(np.sqrt(shifts.var(axis=1).mean()))
    candidate = np.where(np.isfinite(candidate).all(1, keepdims=True), candidate, -original)  # NaN is a wrong answer
    before, after = original.argmax(1), candidate.argmax(1)
    sure_before, sure_after = _calibrated(original, targets), _calibrated(candidate, targets)
    expected = _POINTS_PER_BRIER * ((sure_after - sure_before) ** 2).sum(axis=1)
    common = len(after), 100 * float(np.mean(before != after)), *_mean_and_spread(expected), error
    if targets is None:
        return Loss(*common)
    lost = 100.0 * (before == targets) - 100.0 * (after == targets)
    smoothed = _POINTS_PER_BRIER * (_brier(sure_after, targets) - _brier(sure_before, targets))
    return Loss(*common, 100 * float(np.mean(before == targets)), *_mean_and_spread(lost), *_mean_and_spread(smoothed))


def _mean_and_spread(values: np.ndarray) -> tuple[float, float]:
    return float(values.mean()), float(values.std())


def _brier(confidences: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return (confidences**2).sum(axis=1) - 2 * confidences[np.arange(len(targets)), targets] + 1


def _calibrated(scores: np.ndarray, targets: np.ndarray | None) -> np.ndarray:
    """Return probabilities at the temperature that fits the labels: label smoothing alone skews them severalfold."""
    logs = np.log(probabilities(scores).clip(1e-30))
    if targets is None:
        return np.exp(logs)

    def surprise(sharpness: float) -> float:
        return float(-log_softmax(sharpness * logs, axis=1)[np.arange(len(logs)), targets].mean())

    return softmax(minimize_scalar(surprise, bounds=(0.5, 4), options={"xatol": 0.002}).x * logs, axis=1)


def charge(loss: Loss, pruned: bool) -> float:
    """Return what the budget is charged: the loss, plus an allowance for sampling error.

    Rounding adds noise that no picture was fitted to, so it is allowed one standard error. Pruning is fitted, and
    is pushed to the edge of the budget, so it is charged its 95% upper bound, widened by a test set's own noise.
    """
    if loss.drop is None:
        return 100 * wilson_interval(loss.changed / 100, loss.images, _Z if pruned else 1.0)[1]
    if not pruned:
        error = math.hypot(loss.expected_spread / math.sqrt(loss.images), _UNSEEN_CHANGE / loss.images)
        return max(loss.drop, loss.expected + error)
    allowance = math.hypot(
        _Z * loss.smoothed_spread / math.sqrt(loss.images),
        _Z * 100 * _Z / loss.images,  # keeps a sample with no losses from proving that there are none
        loss.drop_spread / math.sqrt(_TEST_SET),
    )
    # A model is unduly sure of pictures that it has memorised, so fewer of its answers change there.
    doubt = 2 if (loss.original_top1 or 0) >= 100 * _MEMORISED else 1
    return doubt * max(loss.drop, loss.estimate + allowance)


def forecast(loss: Loss, pruned: bool, images: int) -> float:
    """Predict `charge` on that many other pictures, leaving out the noisy count of labels."""
    if loss.drop is None:
        return charge(replace(loss, images=images), pruned)
    return charge(replace(loss, images=images, drop=0), pruned) if pruned else loss.expected


def images_to_confirm(budget: float) -> int:
    """Return how many pictures it takes to confirm a pruned model that spends a third of the budget."""
    share = max(budget, 1e-3) / 100
    return math.ceil(_Z**2 * share / (2 * share / 3) ** 2 / 100) * 100 + 100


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
