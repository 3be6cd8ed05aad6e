"""How the picture size and the learning rate follow the progress of a run, from 0 to 1."""

from dataclasses import dataclass

_SMALLEST_SIDE = 56
_WARM_UP = 0.02


@dataclass(frozen=True)
class Schedule:
    """Progress counts arithmetic, so that the costly full-size stage gets a real share of the learning rate."""

    stages: tuple[tuple[int, float], ...]  # what the size is divided by, and that stage's share of the progress
    images: int  # in the whole run

    @classmethod
    def plan(cls, side: int, images: int, start_small: bool) -> "Schedule":
        if start_small and side >= 4 * _SMALLEST_SIDE:
            return cls(((4, 0.35), (2, 0.2), (1, 0.45)), images)
        if start_small and side >= 2 * _SMALLEST_SIDE:
            return cls(((2, 0.45), (1, 0.55)), images)
        return cls(((1, 1.0),), images)

    def divisor(self, progress: float) -> int:
        for divisor, share in self.stages:
            progress -= share
            if progress < 0:
                return divisor
        return 1

    def progress_per_image(self, divisor: int) -> float:
        return sum(share * each**2 for each, share in self.stages) / (self.images * divisor**2)


def learning_rate_factor(progress: float) -> float:
    return min(0.1 + progress / _WARM_UP, max(0.0, 1 - progress) / (1 - _WARM_UP))
