"""A model's accuracy on labelled pictures. PyTorch and ONNX can agree while both are fed the wrong input."""

from dataclasses import dataclass

import numpy as np

from fmx.core.statistics import wilson_interval
from fmx.runtime.scoring import agree

_TOO_FEW, _ENOUGH = 5, 20  # pictures: under the first nothing is judged, and from the second, the interval is


@dataclass(frozen=True)
class Accuracy:
    share: float
    count: int
    chance: float  # of the same answers, given in another order
    origin: str

    @classmethod
    def of(cls, answers: np.ndarray, targets: np.ndarray, classes: int, origin: str) -> "Accuracy":
        _, kinds = np.unique(np.concatenate([answers, targets]), axis=0, return_inverse=True)
        given, wanted = (
            np.bincount(half, minlength=kinds.max() + 1) / len(half) for half in np.split(kinds.ravel(), 2)
        )
        guessing = 1 / classes if answers.ndim == 1 else 0.5**classes
        chance = max(guessing, float(given @ wanted)) if wanted.max() < 1 else guessing
        return cls(float(agree(answers, targets).mean()), len(targets), chance, origin)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.share, self.count)

    @property
    def is_chance(self) -> bool:
        if self.count >= _ENOUGH and self.chance <= 0.5:
            return self.interval[0] <= self.chance
        return self.count >= _TOO_FEW and self.share <= self.chance + 1e-9

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.share:.1%} (95% interval {low:.1%} to {high:.1%}) on {self.count} pictures of {self.origin}"
