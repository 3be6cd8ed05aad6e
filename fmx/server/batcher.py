"""Dynamic batching: a free worker takes whatever is waiting, so an idle server adds no wait."""

import asyncio
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fmx.core.errors import FmxError
from fmx.runtime.classifier import Classifier
from fmx.runtime.engines.session import random_batch
from fmx.runtime.timing import take_turns
from fmx.server.limits import Refusal, as_refusal

Answer = TypeVar("Answer")
# Runs on a worker. Returns the request's tensor, and the function that turns its logits into the answer.
Prepare = Callable[[], tuple[np.ndarray, Callable[[np.ndarray], Answer]]]

_SHARE_CORES_ABOVE_MS = 2.0


class _Job(NamedTuple):
    prepare: Prepare[Any]
    future: asyncio.Future[Any]


class Batcher:
    def __init__(self, classifier: Classifier, max_queue: int, on_batch: Callable[[int], None]) -> None:
        self._classifier, self._pool, self._max_queue, self._on_batch = classifier, classifier.pool, max_queue, on_batch
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self.pending = 0
        self._pool.warm_up()
        one = random_batch(classifier.model, 1)
        milliseconds = take_turns({1: lambda: classifier.logits(one)}, 0.05)[1].p50_ms
        self.is_heavy = not classifier.session.is_gpu and milliseconds > _SHARE_CORES_ABOVE_MS
        for _ in range(self._pool.workers):
            threading.Thread(target=self._work, name="fmx-batcher", daemon=True).start()

    def check_room(self) -> None:
        if self.pending >= self._max_queue:
            raise Refusal(503, f"the queue is full, with {self._max_queue} requests; try again shortly")

    async def submit(self, prepare: Prepare[Answer]) -> Answer:
        self.check_room()
        future: asyncio.Future[Answer | Exception] = asyncio.get_running_loop().create_future()
        self.pending += 1
        self._jobs.put(_Job(prepare, future))
        try:
            result = await future
        finally:
            self.pending -= 1
        if isinstance(result, FmxError):
            raise as_refusal(result)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while jobs := self._take():
            jobs[0].future.get_loop().call_soon_threadsafe(_deliver, self._answer(jobs))
            del jobs  # or their bodies would stay in memory while the worker waits
        self._jobs.put(None)

    def _take(self) -> list[_Job]:
        """Wait for one job, then add a fair share of the others, so that no worker is left idle."""
        taken = [self._jobs.get()]
        share = min(self._pool.plan.batch, -(-self.pending // self._pool.workers))
        try:
            while len(taken) < share:
                taken.append(self._jobs.get_nowait())
        except Empty:
            pass
        return [job for job in taken if job]

    def _answer(self, jobs: list[_Job]) -> list[tuple[asyncio.Future[Any], Any]]:
        """Return each job's answer or exception. Whatever one request raises, the others go on."""
        results, ready = [], []
        for number, job in enumerate(jobs, start=1):
            try:
                ready.append((job.future, *job.prepare()))
            except Exception as error:
                results.append((job.future, _without_frames(error)))
            # Running as soon as a batch is full keeps large tensors from piling up.
            if ready and (number == len(jobs) or sum(len(tensor) for _, tensor, _ in ready) >= self._pool.plan.batch):
                results += self._run(ready)
                ready = []
        return results

    def _run(self, ready: list[tuple[asyncio.Future[Any], np.ndarray, Callable[[np.ndarray], Any]]]) -> list[Any]:
        batch, size = np.concatenate([tensor for _, tensor, _ in ready]), self._pool.plan.batch
        run = self._classifier.logits if self.is_heavy and self.pending == 1 else self._pool.run
        try:
            logits = np.concatenate([run(batch[start : start + size]) for start in range(0, len(batch), size)])
        except Exception as error:
            return [(future, _without_frames(error)) for future, _, _ in ready]
        self._on_batch(len(batch))
        results, start = [], 0
        for future, tensor, finish in ready:
            try:
                results.append((future, finish(logits[start : start + len(tensor)])))
            except Exception as error:
                results.append((future, _without_frames(error)))
            start += len(tensor)
        return results


def _without_frames(error: Exception) -> Exception:
    """A traceback holds the request's body in a reference cycle, until the next collection."""
    if isinstance(error, FmxError):
        error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


def _deliver(results: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, result in results:
        if not future.done():
            future.set_result(result)
