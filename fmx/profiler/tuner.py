"""Finding the batch size, threads and parallel sessions with the best throughput on this machine."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import log, progress_bar
from fmx.runtime.bulk_settings import Plan, save_plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import GPU_BATCHES, Session, random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.timing import take_turns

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
    session = open_session(ModelFile.read(model), device, threads)
    log.info(f"model {session.model.path} on {session.provider}")
    one = take_turns({1: partial(session.run, random_batch(session.model, 1))}, 0.1)[1].p50_ms / 1000
    sizes = GPU_BATCHES if session.is_gpu else [n for n in _CPU_BATCHES if n == 1 or n * one < _SLOWEST_BATCH_SECONDS]
    latencies: dict[Plan, list[float]] = {}
    bursts, images = {}, {}
    for layout in _layouts(session):
        pool = SessionPool(session, layout)
        for size in sizes:
            plan = Plan(size, layout.threads, layout.sessions, layout.nhwc)
            repeats = int(np.clip(_BURST_SECONDS / (one * size), 1, 64))
            latencies[plan], images[plan] = [], size * repeats * plan.sessions
            bursts[plan] = partial(_burst, pool, random_batch(session.model, size), repeats, latencies[plan])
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
    return Tuning(str(session.model.path), session.provider, trials, best, save_plan(session, best.plan))


def _layouts(session: Session) -> list[Plan]:
    cores = session.threads
    if session.is_gpu:
        return [Plan(1, cores, 1, nhwc) for nhwc in ((False, True) if session.device == "cuda" else (session.nhwc,))]
    return [Plan(1, each, cores // each) for each in sorted({1, 2, 4, cores}) if each <= cores]


def _burst(pool: SessionPool, batch: np.ndarray, repeats: int, latencies: list[float]) -> None:
    def keep_busy(_: int) -> None:
        for _ in range(repeats):
            started = time.perf_counter()
            pool.run(batch)
            latencies.append(time.perf_counter() - started)

    list(pool.map(keep_busy, range(pool.plan.sessions)))
