"""Judging from a sample whether a candidate keeps top-1 within the budget. Everything is in points."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar

from fmx.core.statistics import wilson_interval
from fmx.runtime.scoring import Scoring, agree

_Z = 1.645  # one-sided 95%
_MEMORISED = 0.98
_UNSEEN_CHANGE = 30.0  # a sample with no losses is charged as if it had just missed one this costly
_TEST_SET = 10_000  # the pictures on which a user might check the budget
# Near a decision boundary, margins are spread evenly. Noise of variance v then costs v/8 of top-1 per unit of their
# density, and v/6 of Brier score.
_POINTS_PER_BRIER = 100 * 6 / 8


@dataclass(frozen=True, kw_only=True)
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


def measure_loss(
    original: np.ndarray, candidate: np.ndarray, targets: np.ndarray | None, scoring: Scoring = Scoring()
) -> Loss:
    """Compare two models' logits."""
    shifts = np.take_along_axis(candidate - original, np.argsort(-original, axis=1)[:, :5], axis=1)
    error = float(np.sqrt((np.square(shifts) if scoring.is_multi_label else shifts.var(axis=1)).mean()))
    candidate = np.where(np.isfinite(candidate).all(1, keepdims=True), candidate, -original)  # NaN is a wrong answer
    before, after = scoring.answers(original), scoring.answers(candidate)
    truth = targets if targets is None or targets.ndim == 2 else targets[:, None] == np.arange(original.shape[1])
    sure_before, sure_after = _calibrated(original, truth, scoring), _calibrated(candidate, truth, scoring)
    # A tag has one confidence, where a pair of classes has two that move alike.
    points = _POINTS_PER_BRIER * (2 if scoring.is_multi_label else 1)
    expected = points * np.square(sure_after - sure_before).sum(axis=1)
    loss = Loss(
        images=len(after),
        changed=100 * float(np.mean(~agree(before, after))),
        expected=float(expected.mean()),
        expected_spread=float(expected.std()),
        logit_error=error,
    )
    if targets is None or truth is None:
        return loss
    lost = 100.0 * agree(before, targets) - 100.0 * agree(after, targets)
    smoothed = points * (np.square(sure_after - truth) - np.square(sure_before - truth)).sum(axis=1)
    return replace(
        loss,
        original_top1=100 * float(agree(before, targets).mean()),
        drop=float(lost.mean()),
        drop_spread=float(lost.std()),
        smoothed=float(smoothed.mean()),
        smoothed_spread=float(smoothed.std()),
    )


def _calibrated(logits: np.ndarray, truth: np.ndarray | None, scoring: Scoring) -> np.ndarray:
    """Return probabilities at the temperature that fits the labels: label smoothing alone skews them severalfold."""
    if truth is None:
        return scoring.probabilities(logits)

    def surprise(sharpness: float) -> float:
        sure = scoring.probabilities(sharpness * logits)
        given_to_truth = np.where(truth, sure, 1 - sure) if scoring.is_multi_label else sure[truth]
        return float(-np.log(given_to_truth.clip(1e-30)).mean())

    return scoring.probabilities(minimize_scalar(surprise, bounds=(0.5, 4), options={"xatol": 0.002}).x * logits)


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
