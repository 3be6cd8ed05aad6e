"""Measuring candidates: accuracy on pictures set aside for it, and speed in turns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from fmx.core.errors import FmxError
from fmx.data.datasets import Dataset
from fmx.optimizer.budget import Loss, measure_loss
from fmx.optimizer.techniques.pruning.stages import BATCH
from fmx.runtime.bulk_settings import default_plan
from fmx.runtime.engines.session import Session
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.timing import take_turns

MIN_IMAGES = 32
CALIBRATION_SHARE, CHOICE_SHARE = 0.2, 0.2
# The arithmetic that the original may spend on each set. It bounds the search's time, whatever the data set's size.
_CALIBRATION_FLOPS, _CHOICE_FLOPS, _CONFIRMATION_FLOPS = 10e12, 9e12, 20e12
_PRUNING_FLOPS = 2.7e12


@dataclass(eq=False)
class Candidate:
    name: str
    file: ModelFile
    pruned: bool = False
    exact: bool = False  # computes what the original does
    choice: Loss | None = None
    confirmation: Loss | None = None
    ms: float | None = None  # for one picture; None where the target device is absent
    verdict: str = ""

    @property
    def expected_drop(self) -> float:
        assert self.choice is not None
        return self.choice.estimate if self.pruned else self.choice.expected


@dataclass(frozen=True)
class Splits:
    calibration: Dataset
    choice: Dataset
    confirmation: Dataset
    in_memory: int  # how many of the calibration pictures pruning may hold


def split_images(dataset: Dataset, flops: int) -> Splits:
    def affordable(budget: float, least: int, most: int) -> int:
        return int(np.clip(budget / max(flops, 1), least, most))

    most_calibration = affordable(_CALIBRATION_FLOPS, 256, 4096) // BATCH * BATCH
    most_choice, most_confirmation = affordable(_CHOICE_FLOPS, 500, 3000), affordable(_CONFIRMATION_FLOPS, 2500, 20_000)
    drawn = dataset.shuffled().select(slice(most_calibration + most_choice + most_confirmation))
    used = drawn.readable()
    if len(used) < MIN_IMAGES:
        raise FmxError(f"optimize needs at least {MIN_IMAGES} pictures, and the data has {len(used)}")
    readable = len(used) / len(drawn)
    calibrate = math.ceil(readable * min(len(dataset) * CALIBRATION_SHARE, most_calibration) / BATCH) * BATCH
    choose = calibrate + int(readable * min(len(dataset) * CHOICE_SHARE, most_choice))
    in_memory = min(calibrate, affordable(_PRUNING_FLOPS, 256, 2048) // BATCH * BATCH)
    calibration, choice, confirmation = map(used.select, np.split(np.arange(len(used)), [calibrate, choose]))
    return Splits(calibration, choice, confirmation, in_memory)


class Trials:
    """`device` is where candidates run. If it is not their target, their speed is not measured."""

    def __init__(self, original: ModelFile, splits: Splits, device: str, is_target: bool, threads: int) -> None:
        self.splits, self.device, self.is_target, self.threads = splits, device, is_target, threads
        self.original = original
        self.logits = cache(lambda file, split: self._run(file, getattr(splits, split)))

    def _run(self, file: ModelFile, pictures: Dataset) -> np.ndarray:
        recipe = file.card.preprocessing if file.card else None
        assert recipe is not None
        session = Session(file, self.device, self.threads)
        pool = SessionPool(session, default_plan(session))
        return np.concatenate(
            list(pool.map(lambda batch: pool.run(batch.tensor(recipe)), pictures.batches(pool.plan.batch)))
        )

    def outputs(self, candidate: Candidate, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the original's logits, the candidate's, and the labels."""
        file = self.original if candidate.exact else candidate.file
        return self.logits(self.original, split), self.logits(file, split), getattr(self.splits, split).targets

    def score(self, candidate: Candidate) -> Loss:
        candidate.choice = measure_loss(*self.outputs(candidate, "choice"))
        return candidate.choice

    def confirm(self, candidate: Candidate) -> Loss:
        candidate.confirmation = measure_loss(*self.outputs(candidate, "confirmation"))
        return candidate.confirmation

    def time(self, candidates: Sequence[Candidate], seconds: float) -> None:
        if not self.is_target:
            return
        batch = candidates[0].file.random_batch(1)
        runs: dict[Candidate, Callable[[], object]] = {
            each: partial(Session(each.file, self.device, self.threads).run, batch) for each in candidates
        }
        for candidate, timing in take_turns(runs, seconds).items():
            candidate.ms = timing.p50_ms
