"""Measuring candidates, once each: accuracy on pictures set aside for it, and speed in turns."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from timeit import timeit
from typing import Literal

import numpy as np
from msgspec.structs import replace

from fmx.data.datasets import Dataset
from fmx.optimizer.budget import Loss, Reference
from fmx.optimizer.candidates import Candidate
from fmx.optimizer.pictures import Splits
from fmx.runtime.bulk_settings import default_plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.scoring import Scoring
from fmx.runtime.timing import paired_ms, take_turns

Purpose = Literal["calibration", "choice", "timing", "confirmation", "test"]

_GATE_MS = 0.03  # for the operators that decide whether to go on, measured on an AMD EPYC
_TIMED_PICTURES = 256
_TURN_SECONDS = 0.025  # a shared machine's speed can halve within a fraction of a second
_SETTLE_SECONDS = 0.002  # for OpenVINO's threads to go idle
_FINISHED_SECONDS = 3.0  # its figure is the one that users see, so a stall must weigh little
_PICTURES_TURN_SECONDS = 0.2  # longer, as the call that refills the caches counts too


class Trials:
    """`device` is where candidates run. If it is not their target, their speed is not measured."""

    def __init__(self, original: Candidate, splits: Splits, device: str, is_target: bool, threads: int) -> None:
        self.original, self.splits, self.scoring = original, splits, Scoring.of(original.file)
        self.device, self.is_target, self.threads = device, is_target, threads
        self._logits: dict[tuple[Candidate, Purpose], np.ndarray] = {}
        self._references: dict[Purpose, Reference] = {}
        self._says: dict[Candidate, float] = {}
        self._risks: dict[tuple[Candidate, float, float], float] = {}
        self._leads: dict[tuple[Candidate, Purpose], np.ndarray] = {}
        self._ms: dict[Candidate, float] = {}

    def run(self, file: ModelFile, pictures: Dataset, device: str, batch: int | None = None) -> np.ndarray:
        session = open_session(file, device, self.threads)
        plan = default_plan(session)
        return SessionPool(session, replace(plan, batch=batch or plan.batch)).outputs(pictures)

    def logits(self, candidate: Candidate, purpose: Purpose) -> np.ndarray:
        """A plan for two stages gives what its stages would. Its file is run only once it is a candidate itself."""
        if stages := candidate.stages:
            first, second = self.logits(stages.first, purpose), self.logits(self._stand_in(stages.second), purpose)
            return np.where(self._goes_on(stages.first, stages.margin, purpose), second, first)
        if purpose == "timing" and len(self.splits.timing) == len(self.splits.confirmation):
            purpose = "confirmation"
        if purpose == "choice":
            candidate = self._stand_in(candidate)
        if (candidate, purpose) not in self._logits:
            outputs = self.run(candidate.file, getattr(self.splits, purpose), self._device_of(candidate))
            self._logits[candidate, purpose] = self.scoring.logits(outputs)
        return self._logits[candidate, purpose]

    def reference(self, purpose: Purpose) -> Reference:
        if purpose not in self._references:
            trained_on = purpose in ("calibration", "choice") or (purpose != "test" and not self.splits.is_held_out)
            logits, targets = self.logits(self.original, purpose), getattr(self.splits, purpose).targets
            self._references[purpose] = Reference(logits, targets, self.scoring, trained_on)
        return self._references[purpose]

    def loss(self, candidate: Candidate, purpose: Purpose, plan: Candidate | None = None) -> Loss:
        """Only the confirmation is charged, so only it needs a say. `plan` is what a finished file was built from."""
        say = self._confirming_say(plan or candidate) if purpose == "confirmation" else 0.0
        return self.reference(purpose).loss(self.logits(candidate, purpose), say)

    def say(self, single: Candidate) -> float:
        """One that only rounds the original knows nothing more."""
        if single.departure == "fitted" and single not in self._says and self.reference("confirmation").can_judge:
            self._says[single] = self.reference("confirmation").say(self.logits(single, "timing"))
        return self._says.get(single, 0.0)

    def risk(self, candidate: Candidate) -> float:
        """Forecast the loss, from the errors on the choice pictures, and the original's leads on unseen ones."""
        if stages := candidate.stages:
            return self.own_risk(stages.first, stages.margin, self.say(stages.first)) + self.risk(stages.second)
        return self.own_risk(candidate, say=self.say(candidate))

    def own_risk(self, single: Candidate, margin: float = 0.0, say: float = 0.0) -> float:
        if (single, margin, say) not in self._risks:
            errors = self.reference("choice").lead_errors(self.logits(single, "choice"))
            self._risks[single, margin, say] = self.reference("confirmation").risk(errors, margin, say)
        return self._risks[single, margin, say]

    def passed_on(self, first: Candidate, margin: float) -> float:
        return float(np.mean(self._goes_on(first, margin, "timing")))

    def ms(self, candidate: Candidate) -> float:
        """Return the mean time for one picture."""
        if stages := candidate.stages:
            share = self.passed_on(stages.first, stages.margin)
            return (1 - share) * (self.ms(stages.first) + _GATE_MS) + share * self.slowest_ms(candidate)
        if candidate not in self._ms:
            self.retime([candidate])
        return self._ms[candidate]

    def slowest_ms(self, candidate: Candidate) -> float:
        stages = candidate.stages
        if stages is None:
            return self.ms(candidate)
        if stages.always:
            return self.ms(stages.always)
        return (0 if stages.is_one_network else self.ms(stages.first)) + _GATE_MS + self.ms(stages.second)

    def retime(self, candidates: Sequence[Candidate], seconds: float = 0.5, beside: Candidate | None = None) -> None:
        """A machine's speed drifts. So these are timed beside one that was timed before, and scaled as it was."""
        yardstick = beside or min((each for each in self._ms if each.departure != "fitted"), key=self.ms, default=None)
        times = self.time(list(dict.fromkeys(filter(None, [yardstick, *candidates]))), seconds)
        drift = times[yardstick] / self.ms(yardstick) if yardstick else 1.0
        self._ms |= {each: ms / drift for each, ms in times.items()}

    def time_afresh(self, candidates: Sequence[Candidate]) -> None:
        self._ms = self.time(candidates, seconds=0.8)

    def time_finished(self, final: Candidate, plan: Candidate) -> None:
        """Time the file of a plan, for long enough to meet each picture twice."""
        pictures = min(len(self.splits.timing), _TIMED_PICTURES)
        self.retime([final], max(_FINISHED_SECONDS, 2 * pictures * self.ms(plan) / 1000), beside=self.original)

    def time(self, candidates: Sequence[Candidate], seconds: float) -> dict[Candidate, float]:
        """A file of two stages takes as long as its pictures are hard, so it is timed on real ones."""
        runs = {each: open_session(each.file, self._device_of(each), self.threads).run for each in candidates}
        if not any(map(_depends_on_the_picture, candidates)):
            calls = {each: partial(run, random_batch(each.file, 1)) for each, run in runs.items()}
            return paired_ms(take_turns(calls, seconds, turn_seconds=_TURN_SECONDS, settle_seconds=_SETTLE_SECONDS))
        pictures = self.splits.timing.select(slice(_TIMED_PICTURES))
        rounds = {each: _Rounds(run, each.file, pictures) for each, run in runs.items()}
        take_turns(rounds, seconds, turn_seconds=_PICTURES_TURN_SECONDS, settle_seconds=_SETTLE_SECONDS)
        return {each: one.mean_ms for each, one in rounds.items()}

    def _confirming_say(self, candidate: Candidate) -> float | np.ndarray:
        if stages := candidate.stages:
            goes_on = self._goes_on(stages.first, stages.margin, "confirmation")
            return np.where(goes_on, self.say(stages.second), self.say(stages.first))
        return self.say(candidate)

    def _goes_on(self, first: Candidate, margin: float, purpose: Purpose) -> np.ndarray:
        if (first, purpose) not in self._leads:
            self._leads[first, purpose] = self.scoring.margins(self.logits(first, purpose))
        return self._leads[first, purpose][:, None] < margin

    def _stand_in(self, single: Candidate) -> Candidate:
        """The search has checked that the rewritten original computes the same, so it need not be run as well."""
        return self.original if single.departure == "none" and self.device == "cpu" else single

    def _device_of(self, candidate: Candidate) -> str:
        """The original is measured as it runs today, which is not on OpenVINO."""
        return "cpu" if candidate is self.original and self.device == "openvino" else self.device


def _depends_on_the_picture(candidate: Candidate) -> bool:
    card = candidate.file.card
    return bool(card and card.second_stage and card.second_stage.share < 1)


class _Rounds:
    """Each call runs the next picture. Its time is kept apart, so that every picture counts once in the mean."""

    def __init__(self, run: Callable[[np.ndarray], np.ndarray], file: ModelFile, pictures: Dataset) -> None:
        assert file.card is not None and file.card.preprocessing is not None
        self._run, self._seconds = run, [list[float]() for _ in range(len(pictures))]
        self._next = cycle(zip(pictures.tensor(file.card.preprocessing)[:, None], self._seconds, strict=True))

    def __call__(self) -> None:
        picture, seconds = next(self._next)
        seconds.append(timeit(partial(self._run, picture), number=1))

    @property
    def mean_ms(self) -> float:
        return 1000 * float(np.mean([np.median(seconds) for seconds in self._seconds if seconds]))
