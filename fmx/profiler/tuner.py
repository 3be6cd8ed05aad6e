"""Finding the batch size, threads and parallel sessions with the best throughput on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import log, progress_bar
from fmx.runtime.bulk_settings import Plan, save_plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import GPU_BATCHES, Session
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.stages import with_stand_ins
from fmx.runtime.timing import in_rotation, take_turns

_CPU_BATCHES = (1, 2, 4, 8, 16, 32, 64)
_SLOWEST_BATCH_SECONDS = 0.4
_BURST_SECONDS = 0.05


@dataclass(frozen=True)
class Trial:
    plan: Plan
    images_per_second: float
    p99_ms: float  # of one batch, with all the sessions busy


@dataclass(frozen=True)
class Tuning:
    model: str
    provider: str
    trials: list[Trial]
    best: Trial
    saved_to: Path


def tune(
    model: StrPath | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_latency_ms: float | None = None,
    seconds: float = 0.8,
) -> Tuning:
    """Try plans in turns, and save the best for `infer`, `eval` and `serve` to use on this machine."""
    file = ModelFile.read(model)
    timed, inputs = with_stand_ins(file)
    session = open_session(timed, device, threads)
    log.info(f"model {session.model.path} on {session.provider}")
    one = take_turns({1: in_rotation(session.run, inputs, 1)}, 0.1)[1].p50_ms / 1000
    sizes = GPU_BATCHES if session.is_gpu else [n for n in _CPU_BATCHES if n == 1 or n * one < _SLOWEST_BATCH_SECONDS]
    latencies: dict[Plan, list[float]] = {}
    bursts, images = {}, {}
    for layout in _layouts(session):
        pool = SessionPool(session, layout)
        for size in sizes:
            plan = Plan(size, layout.threads, layout.sessions, layout.nhwc)
            repeats = int(np.clip(_BURST_SECONDS / (one * size), 1, 64))
            latencies[plan], images[plan] = [], size * repeats * plan.sessions
            bursts[plan] = partial(_burst, pool, in_rotation(pool.run, inputs, size), repeats, latencies[plan])
    with progress_bar("Tuning", 1) as advance:
        timings = take_turns(bursts, seconds, advance)
    trials = [
        Trial(
            plan, 1000 * images[plan] / timing.p50_ms, 1000 * float(np.percentile(latencies[plan][plan.sessions :], 99))
        )
        for plan, timing in timings.items()
    ]
    allowed = [trial for trial in trials if max_latency_ms is None or trial.p99_ms <= max_latency_ms]
    if not allowed:
        quickest = min(trial.p99_ms for trial in trials)
        raise FmxError(f"no plan answers within {max_latency_ms:g} ms; the quickest takes {quickest:.2f} ms")
    best = max(allowed, key=lambda trial: trial.images_per_second)
    return Tuning(
        str(session.model.path),
        session.provider,
        trials,
        best,
        save_plan(open_session(file, session.device, threads), best.plan),
    )


def _layouts(session: Session) -> list[Plan]:
    cores = session.threads
    if session.is_gpu:
        return [Plan(1, cores, 1, nhwc) for nhwc in ((False, True) if session.device == "cuda" else (session.nhwc,))]
    return [Plan(1, each, cores // each) for each in sorted({1, 2, 4, cores}) if each <= cores]


def _burst(pool: SessionPool, run: Callable[[], object], repeats: int, latencies: list[float]) -> None:
    def keep_busy(_: int) -> None:
        for _ in range(repeats):
            started = time.perf_counter()
            run()
            latencies.append(time.perf_counter() - started)

    list(pool.map(keep_busy, range(pool.plan.sessions)))
