"""Timing contenders in turns, so that a noisy machine treats them alike."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import TypeVar

import numpy as np

Key = TypeVar("Key", bound=Hashable)

_MIN_TURNS = 3
# Another library's idle threads can spin for 70 ms, which would take cores from the next contender.
_SETTLE_SECONDS = 0.08


@dataclass(frozen=True)
class Timing:
    turns: list[list[float]]  # seconds per call

    @property
    def milliseconds(self) -> np.ndarray:
        return 1000 * np.concatenate(self.turns)

    def percentile_ms(self, percent: float) -> float:
        return float(np.percentile(self.milliseconds, percent))

    @property
    def p50_ms(self) -> float:
        return self.percentile_ms(50)

    @property
    def typical_ms(self) -> float:
        """Every turn counts alike. A percentile would follow the few in which a shared machine happened to be quiet."""
        return 1000 * float(np.exp(np.log([np.median(turn) for turn in self.turns]).mean()))

    @property
    def calls_per_second(self) -> np.ndarray:
        """One rate for each turn."""
        return np.array([len(turn) / sum(turn) for turn in self.turns])


def take_turns(
    contenders: Mapping[Key, Callable[[], object]],
    seconds: float,
    on_round: Callable[[float], None] = lambda _: None,
    turn_seconds: float = 0.2,
    settle_seconds: float = _SETTLE_SECONDS,
) -> dict[Key, Timing]:
    """Time each contender for about `seconds`, after warm-up. A call must return only when its work is done."""
    timings = {key: Timing([]) for key in contenders}
    calls = [min(_turn(call, min(turn_seconds, seconds / _MIN_TURNS))) for call in contenders.values()]
    # Calls that outlast a turn get fewer rounds, so that they take at most about twice as long as was asked.
    rounds = max(_MIN_TURNS, round(seconds / max(turn_seconds, fmean(calls) / 2)))
    keys = list(contenders)
    for number in range(rounds):
        for key in keys[number % len(keys) :] + keys[: number % len(keys)]:
            time.sleep(settle_seconds if len(keys) > 1 else 0)
            samples = _turn(contenders[key], seconds / rounds)
            timings[key].turns.append(samples[1:] or samples)  # the first call refills the caches
        on_round(1 / rounds)
    return timings


def paired_ms(timings: Mapping[Key, Timing]) -> dict[Key, float]:
    """Compare contenders within each round, where the machine's changes of speed cancel."""
    logs = np.log([[np.median(turn) for turn in timing.turns] for timing in timings.values()])
    paces = np.median(logs - np.median(logs, axis=1, keepdims=True), axis=0)  # the machine's, in each round
    return dict(zip(timings, (1000 * np.exp(np.median(logs - paces, axis=1) + paces.mean())).tolist(), strict=True))


def in_rotation(run: Callable[[np.ndarray], object], inputs: np.ndarray, batch: int) -> Callable[[], object]:
    """Return a call that runs the next `batch` of the inputs each time, for a model whose time depends on them."""
    repeated = inputs[np.arange(max(len(inputs) // batch, 1) * batch) % len(inputs)]
    batches = cycle(np.split(repeated, len(repeated) // batch))
    return lambda: run(next(batches))


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        started = time.perf_counter()
        call()
        ended = time.perf_counter()
        samples.append(ended - started)
        if ended >= deadline:
            return samples
