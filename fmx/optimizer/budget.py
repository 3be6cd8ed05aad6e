"""Judging from a sample whether a candidate keeps top-1 within the budget. Everything is in points."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fmx.optimizer.temperature import chance_of, fitted_sharpness, surprise
from fmx.runtime.scoring import Scoring, agree

_TEST_SET = 10_000  # the pictures on which a user might check the budget
_FORECASTS_WORTH = 2  # lost pictures
# Close calls are rarer among the pictures that a model was trained on, and the more so, the fewer it gets wrong.
# docs/benchmarks.md has the measurements that these were tuned on.
_UNMEMORISED_ERROR, _LEAST_DOUBT, _MOST_DOUBT = 0.16, 1.25, 10.0
# A candidate's say is its weight beside the original's, in the logits that best predict the labels.
_SAYS, _SAY_CAUTION = np.linspace(0, 0.5, 26), 1.5  # the second in standard errors
_LEAST_COST = 0.25  # of what the changed answers cost by the original's confidence alone, whatever the say


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A candidate against the original, on the same pictures. Errors are standard errors."""

    images: int
    changed: float  # answers that differ
    expected: float  # each changed answer costs how much likelier the original's was; with no labels, all of it
    expected_error: float
    original_top1: float | None = None
    drop: float | None = None  # counted with the labels
    drop_error: float = 0.0
    doubt: float = 1.0  # how many times more unseen pictures are taken to lose
    forecast: float | None = None  # from how far the logits moved on other pictures

    @property
    def top1(self) -> float | None:
        return None if self.original_top1 is None or self.drop is None else self.original_top1 - self.drop

    @property
    def estimate(self) -> float:
        """Few answers change, so the count is noisy. It moves the expected loss as far as it can be trusted.

        A search keeps what passes, so a low count weighs only beyond its standard error.
        """
        if self.drop is None:
            return self.doubt * self.expected
        counted = min(max(self.expected, self.drop), self.drop + self._floored(self.drop_error))
        if counted == self.expected:
            return self.doubt * self.expected
        # The confidences are taken to be wrong by about their own size, and by a fifth of the changes at least.
        variance = max(self.expected, self.changed / 5) ** 2
        trust = variance / (variance + self.drop_error**2)
        return self.doubt * max(0.0, self.expected + trust * (counted - self.expected))

    @property
    def charge(self) -> float:
        """What the budget is charged: the estimate, one more lost picture, and this sample's and a test's noise.

        On a few hundred pictures, one unlucky answer would fail any candidate. So the forecast counts as a further
        sample, of the size that would hold two lost pictures, unless the estimate is beyond it by more than chance.
        """
        one, error = one_picture(self.images), self.doubt * self.expected_error
        prior = self.doubt * (self.forecast or 0) + one / 2
        trust = 1.0 if self.forecast is None else self.images / (self.images + 100 * _FORECASTS_WORTH / prior)
        test_noise = 100 * math.sqrt(self.changed / 100 / _TEST_SET)
        blended = prior + trust * (self.estimate - prior) + math.hypot(trust * one, trust * error, test_noise)
        return max(blended, self.estimate - error)

    def on_more(self, times: int) -> "Loss":
        """Return the same loss, as if that many times the pictures had shown it."""
        root = math.sqrt(times)
        return replace(
            self,
            images=times * self.images,
            expected_error=self.expected_error / root,
            drop_error=self.drop_error / root,
        )

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the counted drop or, with no labels, of the changed answers."""
        centre, error = (self.changed, self.expected_error) if self.drop is None else (self.drop, self.drop_error)
        margin = 1.96 * self._floored(error)
        return max(centre - margin, 0.0) if self.drop is None else centre - margin, centre + margin

    def _floored(self, error: float) -> float:
        """A sample with no changes shows no spread, but is still unsure by a picture."""
        return math.hypot(error, one_picture(self.images))


def one_picture(images: int) -> float:
    return 100 / (images + 1)


def images_to_confirm(budget: float) -> int:
    """Return how many pictures leave a third of the budget to spend, once one of them is charged as lost."""
    return math.ceil(150 / max(budget, 1e-3))


class Reference:
    """The original's logits on some pictures, with their labels if there are any."""

    def __init__(self, logits: np.ndarray, targets: np.ndarray | None, scoring: Scoring, trained_on: bool) -> None:
        self._logits, self._targets, self._scoring = logits, targets, scoring
        self._answers, self._leads = scoring.answers(logits), scoring.margins(logits)
        self._sharpness = 1.0 if targets is None else fitted_sharpness(scoring, logits, targets, most=4)
        self._sure = scoring.probabilities(self._sharpness * logits)
        right = chance_of(self._answers, self._sure) if targets is None else agree(self._answers, targets)
        error = (np.sum(1.0 - right) + 0.5) / len(logits)
        doubt = float(np.clip(math.sqrt(_UNMEMORISED_ERROR / error), _LEAST_DOUBT, _MOST_DOUBT))
        self.doubt = doubt if trained_on else 1.0
        self.can_judge = targets is not None and not trained_on  # whether a candidate knows more than the original

    def say(self, logits: np.ndarray) -> float:
        """Return the least say that the labels allow a candidate, from its logits on the first pictures.

        One that is the original plus noise has none. One that sees what the original misses has some, and then it is
        often right where it is sure and the original is not. Every label bears on that, not only the few that change.
        """
        if self._targets is None or not self.can_judge or not np.isfinite(logits).all():
            return 0.0
        own, targets = self._logits[: len(logits)], self._targets[: len(logits)]
        misfits = np.array([surprise(self._scoring, self._blended(own, logits, say), targets) for say in _SAYS])
        return float(_SAYS[np.argmax(misfits <= misfits.min() + _SAY_CAUTION**2 / 2)])

    def loss(self, logits: np.ndarray, say: float | np.ndarray = 0.0) -> Loss:
        """`say` may be a column, with that of the stage that answered each picture."""
        answers = self._scoring.answers(logits := self._finite(logits))
        changed, root = ~agree(self._answers, answers), math.sqrt(len(logits))
        if self._targets is None:
            costs, counted = 100.0 * changed, {}
        else:
            both = self._scoring.probabilities(self._blended(self._logits, logits, say))
            alone, heard = (chance_of(self._answers, sure) - chance_of(answers, sure) for sure in (self._sure, both))
            costs = 100 * _dearer(heard, alone)
            was_right = agree(self._answers, self._targets)
            lost = 100.0 * was_right - 100.0 * agree(answers, self._targets)
            counted = {"original_top1": 100 * was_right.mean(), "drop": lost.mean(), "drop_error": lost.std() / root}
        return Loss(
            images=len(logits),
            changed=100 * float(changed.mean()),
            expected=float(costs.mean()),
            expected_error=float(costs.std()) / root,
            doubt=self.doubt,
            **{name: float(value) for name, value in counted.items()},
        )

    def lead_errors(self, logits: np.ndarray) -> np.ndarray:
        """Return, in order, how far a candidate moves the lead of the original's answer, on the closest third."""
        shifts, rows = self._finite(logits) - self._logits, np.arange(len(logits))
        if self._scoring.is_multi_label:
            errors = shifts[rows, np.abs(self._logits).argmin(axis=1)]
        else:
            second, first = np.argpartition(self._logits, -2, axis=1)[:, -2:].T
            errors = shifts[rows, first] - shifts[rows, second]
        return np.sort(np.abs(errors[np.argsort(self._leads)[: max(1, len(logits) // 3)]]))

    def risk(self, errors: np.ndarray, margin: float = 0.0, say: float = 0.0) -> float:
        """Forecast the loss from answers that lead by more than `margin`, smoothly enough to rank candidates by.

        Each picture's lead is tried against all the `lead_errors`, which may come from other pictures.
        """
        overturned = (1 - np.searchsorted(errors, self._leads + margin, side="right") / len(errors)) / 2
        # Where it overturns an answer, its own leads by the margin at least.
        alone, heard = (np.tanh(self._blended(self._leads, -margin, each) / 2) for each in (0.0, say))
        costs = overturned if self._targets is None else _dearer(heard * overturned, alone * overturned)
        return 100 * float(costs.mean())

    def hardest_hit_class(self, logits: np.ndarray) -> tuple[int, float] | None:
        """Return the class that bears most of the loss, and its own drop, if it does so beyond chance."""
        if self._scoring.is_multi_label:
            return None
        truth = self._answers if self._targets is None else self._targets
        lost = (self._answers == truth).astype(int) - (logits.argmax(1) == truth)
        net = np.bincount(truth, lost)
        worst = int(net.argmax())
        if net[worst] <= net.clip(0).sum() / 2 or net[worst] <= 2 * math.sqrt(np.abs(lost[truth == worst]).sum()):
            return None
        return worst, 100 * float(lost[truth == worst].mean())

    def _blended(self, own: np.ndarray, other: float | np.ndarray, say: float | np.ndarray) -> np.ndarray:
        return self._sharpness * (own + say * (other - own))

    def _finite(self, logits: np.ndarray) -> np.ndarray:
        """NaN is a wrong answer."""
        return np.where(np.isfinite(logits).all(1, keepdims=True), logits, -self._logits)


def _dearer(with_say: np.ndarray, without: np.ndarray) -> np.ndarray:
    """A say is estimated, so only so much may rest on it."""
    return max(with_say, _LEAST_COST * without, key=np.mean)
