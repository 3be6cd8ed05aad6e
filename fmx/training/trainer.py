"""The training loop, resumable at any step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from fmx.core.card import Preprocessing
from fmx.core.errors import FmxError
from fmx.data.datasets import Dataset
from fmx.training.learner import Learner
from fmx.training.schedule import Course, Schedule, Stage

Teacher = Callable[[Dataset, np.ndarray], np.ndarray]  # gives logits for a batch, or for its changed pictures
Changes = Callable[[Dataset, Preprocessing, Stage, int], np.ndarray]  # takes a seed last

_MOST_REPEATS = 10  # of a rare class's pictures, in one epoch


@dataclass(frozen=True)
class Epoch:
    """One point of the training curves."""

    epoch: float
    minutes: float
    size: int
    loss: float
    validation_top1: float


@dataclass
class Position:
    step: int = 0
    stage: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)


def expected_draws(targets: np.ndarray) -> np.ndarray:
    """Return how often each picture comes in an epoch, so that the classes come equally often."""
    counts = np.bincount(targets)
    draws = np.minimum(len(targets) / np.count_nonzero(counts) / counts[targets], _MOST_REPEATS)
    return draws / draws.mean()


class Trainer:
    def __init__(
        self,
        learner: Learner,
        recipe: Preprocessing,
        data: Dataset,
        *,
        epochs: float,
        seed: int,
        changes: Changes,
        course: Course,
        teacher: Teacher | None,
        balance: bool = False,
    ) -> None:
        self.position = Position()
        self.history: list[Epoch] = []
        self._recipe, self._data, self._seed, self._teacher = recipe, data, seed, teacher
        self.learner, self._changes = learner, changes
        self._draws = expected_draws(data.targets) if balance and data.targets is not None else np.ones(len(data))
        # Small data sets get enough steps, and large pictures fit in memory.
        self._batch = min(len(data), int(np.clip(len(data) // 64, 16, 192 if max(recipe.size) <= 64 else 64)))
        self._steps_per_epoch = len(data) // self._batch
        images = max(1, round(epochs * self._steps_per_epoch)) * self._batch
        self._schedule = Schedule(images, course)
        self._order_of = lru_cache(maxsize=1)(self._order)
        learner.grow_to(self._stage.width)

    def run(self, validation: Dataset | None, minutes: float | None) -> Iterator[Epoch | None]:
        """Train until the epochs or the minutes are spent. Yield after each step, with an Epoch where one ends."""
        at = self.position
        while at.progress < 1:
            started = time.monotonic()
            self._step()
            at.step += 1
            at.progress += self._batch * self._schedule.progress_per_image(self._stage) + 1e-12
            if minutes is not None:
                at.progress = max(at.progress, (at.seconds + time.monotonic() - started) / (60 * minutes))
            if at.progress >= 1 and self._stage != self._schedule.stages[-1]:
                self._step()  # however short the run, it ends on the final network and size
            ended = at.progress >= 1 or at.step % self._steps_per_epoch == 0
            top1 = self._validate(validation) if ended and validation else 0.0
            at.seconds += time.monotonic() - started
            if ended:
                epoch, size = at.step / self._steps_per_epoch, self._stage.recipe(self._recipe).size[0]
                self.history.append(Epoch(epoch, at.seconds / 60, size, float(np.mean(at.losses)), top1))
                at.losses.clear()
            yield self.history[-1] if ended else None

    def state(self) -> dict[str, Any]:
        history = [asdict(epoch) for epoch in self.history]
        return {"learner": self.learner.state(), "position": asdict(self.position), "history": history}

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.restore(state["learner"])
        self.position = Position(**state["position"])
        self.history = [Epoch(**epoch) for epoch in state["history"]]

    @property
    def _stage(self) -> Stage:
        return self._schedule.stages[self.position.stage]

    def _order(self, epoch: int) -> np.ndarray:
        """Each picture comes as often as it is expected to, rounded up or down by chance."""
        rng = np.random.default_rng([self._seed, 0, epoch])
        order = rng.permutation(len(self._data))
        places = np.searchsorted(np.cumsum(self._draws[order]), np.arange(len(order)) + rng.uniform(0.01, 0.99))
        return rng.permutation(order[places])

    def _step(self) -> None:
        at = self.position
        at.stage = self._schedule.stage_index(at.progress)
        self.learner.grow_to(self._stage.width)
        # Randomness follows from the seed and the step alone, so a resumed run equals an unbroken one.
        epoch, index = divmod(at.step, self._steps_per_epoch)
        batch = self._data.select(self._order_of(epoch)[index * self._batch : (index + 1) * self._batch])
        seed = int(np.random.default_rng([self._seed, 1, at.step]).integers(2**63))
        images = self._changes(batch, self._recipe, self._stage, seed)
        taught = self._teacher(batch, images) if self._teacher else None
        rate = self._schedule.learning_rate_factor(at.progress)
        at.losses.append(self.learner.learn(images, batch.targets, taught, rate))
        if not np.isfinite(at.losses[-1]):
            raise FmxError(f"training diverged at step {at.step}; try another --seed")

    def _validate(self, validation: Dataset) -> float:
        """Return top-1 against the labels or, without any, against the teacher."""
        right, recipe = 0, self._stage.recipe(self._recipe)
        for batch in validation.batches(self._batch):
            images, expected = batch.tensor(recipe), batch.targets
            if expected is None and self._teacher:
                expected = self._teacher(batch, images).argmax(1)
            right += int((self.learner.answers(images) == expected).sum())
        return right / len(validation)
