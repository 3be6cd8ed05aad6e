"""Measuring candidates: accuracy on pictures set aside for it, and speed in turns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from msgspec.structs import replace

from fmx.core.errors import FmxError
from fmx.data.datasets import Dataset
from fmx.data.duplicates import distinct
from fmx.optimizer.budget import Loss, measure_loss
from fmx.optimizer.candidates import Candidate
from fmx.runtime.bulk_settings import default_plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.scoring import Scoring
from fmx.runtime.timing import take_turns

Purpose = Literal["calibration", "choice", "confirmation"]

BATCH = 8
MIN_IMAGES = 32
CALIBRATION_SHARE, CHOICE_SHARE = 0.2, 0.2
# The arithmetic that the original may spend on each set. It bounds the search's time, whatever the data set's size.
_CALIBRATION_FLOPS, _CHOICE_FLOPS, _CONFIRMATION_FLOPS = 10e12, 9e12, 20e12
_PRUNING_FLOPS = 2.7e12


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
    used = distinct(drawn).readable()
    if len(used) < MIN_IMAGES:
        raise FmxError(f"optimize needs at least {MIN_IMAGES} different pictures, and the data has {len(used)}")
    readable = len(used) / len(drawn)
    calibrate = math.ceil(readable * min(len(dataset) * CALIBRATION_SHARE, most_calibration) / BATCH) * BATCH
    choose = calibrate + int(readable * min(len(dataset) * CHOICE_SHARE, most_choice))
    in_memory = min(calibrate, affordable(_PRUNING_FLOPS, 256, 2048) // BATCH * BATCH)
    calibration, choice, confirmation = map(used.select, np.split(np.arange(len(used)), [calibrate, choose]))
    return Splits(calibration, choice, confirmation, in_memory)


class Trials:
    """`device` is where candidates run. If it is not their target, their speed is not measured."""

    def __init__(self, original: Candidate, splits: Splits, device: str, is_target: bool, threads: int) -> None:
        self.original, self.splits, self.scoring = original, splits, Scoring.of(original.file)
        self.device, self.is_target, self.threads = device, is_target, threads
        self._logits: dict[tuple[Candidate, Purpose], np.ndarray] = {}

    def run(self, file: ModelFile, pictures: Dataset, device: str, batch: int | None = None) -> np.ndarray:
        session = open_session(file, device, self.threads)
        plan = default_plan(session)
        return SessionPool(session, replace(plan, batch=batch or plan.batch)).outputs(pictures)

    def logits(self, candidate: Candidate, purpose: Purpose) -> np.ndarray:
        if (candidate, purpose) not in self._logits:
            outputs = self.run(candidate.file, getattr(self.splits, purpose), self.device)
            self._logits[candidate, purpose] = self.scoring.logits(outputs)
        return self._logits[candidate, purpose]

    def evidence(self, candidate: Candidate, purpose: Purpose) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the original's logits, the candidate's, and the labels."""
        targets = getattr(self.splits, purpose).targets
        return self.logits(self.original, purpose), self.logits(candidate, purpose), targets

    def loss(self, candidate: Candidate, purpose: Purpose) -> Loss:
        return measure_loss(*self.evidence(candidate, purpose), self.scoring)

    def milliseconds(self, candidates: Sequence[Candidate], seconds: float) -> dict[Candidate, float]:
        """Time one picture, with the candidates taking turns."""
        runs = {
            each: partial(open_session(each.file, self.device, self.threads).run, random_batch(each.file, 1))
            for each in candidates
        }
        return {candidate: timing.p50_ms for candidate, timing in take_turns(runs, seconds).items()}
