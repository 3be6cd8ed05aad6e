"""How the pictures, the network and the learning rate follow the progress of a run, from 0 to 1."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from fmx.core.card import Preprocessing

_SMALLEST_SIDE = 56


@dataclass(frozen=True)
class Stage:
    share: float = 1.0  # of the progress
    size: float = 1.0  # of the final side
    width: float = 1.0  # of the final width
    rate: float = 1.0  # of the highest learning rate, at the stage's start
    erase: bool = True  # whether patches of the pictures are blanked

    @property
    def cost(self) -> float:
        """The time for one picture, against the final network's. Narrow layers use a CPU less well."""
        return self.size**2 * self.width**1.5

    def recipe(self, final: Preprocessing) -> Preprocessing:
        return replace(final, size=(round(final.size[0] * self.size), round(final.size[1] * self.size)))


@dataclass(frozen=True)
class Course:
    stages: tuple[Stage, ...] = (Stage(),)
    warm_up: float = 0.02  # of the progress


# Tuned on Fashion-MNIST, with the GoogLeNet at 224 pixels.
GROWING = Course((
    Stage(0.14, size=1 / 2, width=0.25, rate=0.5),
    Stage(0.14, size=5 / 7, width=0.25, rate=0.4),
    Stage(0.27, width=0.25, rate=0.28),
    Stage(0.35, width=0.5, rate=0.14, erase=False),
    Stage(0.10, rate=0.025, erase=False),
))  # fmt: skip
# A picture of 5/7 the side costs half as much, and the last stage lets the network adjust to the full size.
FINE_TUNING = Course(warm_up=0.1)
ENLARGING = Course((Stage(0.6, size=5 / 7), Stage(0.4, rate=0.35)), warm_up=0.1)


def can_grow(side: int) -> bool:
    return side * GROWING.stages[0].size >= _SMALLEST_SIDE


class Schedule:
    """Progress counts time, not pictures, so that a run with a time limit passes through every stage."""

    def __init__(self, images: int, course: Course) -> None:
        self.stages, self._warm_up = course.stages, course.warm_up
        self._starts = list(accumulate((stage.share for stage in self.stages[:-1]), initial=0.0))
        self._total_cost = images / sum(stage.share / stage.cost for stage in self.stages)

    def stage_index(self, progress: float) -> int:
        return sum(progress >= start for start in self._starts[1:])

    def progress_per_image(self, stage: Stage) -> float:
        return stage.cost / self._total_cost

    def learning_rate_factor(self, progress: float) -> float:
        rates = [stage.rate for stage in self.stages]
        decayed = np.interp(progress, [self._warm_up, *self._starts[1:], 1], [*rates, 0])
        return float(min(rates[0] * (0.1 + progress / self._warm_up), decayed))
