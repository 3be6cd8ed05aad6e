"""Dynamic batching: whatever is waiting runs as one batch, so an idle server adds no wait."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fmx.core.errors import FmxError
from fmx.server.board import PENDING, Board
from fmx.server.limits import Refusal

Results = list[tuple["Job", Any]]  # an answer or an exception


class Job(NamedTuple):
    prepare: Callable[[], Any]  # returns one picture, or a tensor of several
    run: Callable[[Sequence[Any]], Sequence[Any]]  # jobs with the same one can share a batch
    batch: int  # the pictures that fill one
    future: asyncio.Future[Any]


class Batcher:
    def __init__(self, threads: int, max_queue: int, board: Board) -> None:
        self._threads, self._max_queue, self._board = threads, max_queue, board
        self._waiting, self._brief = deque[Job](), deque[Job]()
        self._arrival = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._work, name="fmx-batcher", daemon=True).start()

    def check_room(self) -> None:
        if self._board.total(PENDING) >= self._max_queue:
            raise Refusal(503, f"the queue is full, with {self._max_queue} requests; try again shortly")

    async def submit(
        self, prepare: Callable[[], Any], run: Callable[..., Any], batch: int, is_brief: bool = False
    ) -> Any:
        """Handing the interpreter to another thread costs more than a brief job does, so those stay on this one."""
        self.check_room()
        loop = asyncio.get_running_loop()
        job = Job(prepare, run, batch, loop.create_future())
        self._board.add(PENDING, 1)
        if is_brief and self._threads == 1:
            if not self._brief:
                loop.call_soon(self._run_brief_jobs)
            self._brief.append(job)
        else:
            with self._arrival:
                self._waiting.append(job)
                self._arrival.notify()
        try:
            result = await job.future
        finally:
            self._board.add(PENDING, -1)
        if isinstance(result, Exception):
            raise result
        return result

    def _run_brief_jobs(self) -> None:
        while self._brief:
            self._deliver(*_answered(_alike(self._brief, len(self._brief))))

    def _work(self) -> None:
        while True:
            with self._arrival:
                self._arrival.wait_for(lambda: self._waiting)
                jobs = _alike(self._waiting, -(-len(self._waiting) // self._threads))  # leaving no thread idle
            jobs[0].future.get_loop().call_soon_threadsafe(self._deliver, *_answered(jobs))
            del jobs  # or their bodies would stay in memory while the thread waits

    def _deliver(self, results: Results, sizes: list[int]) -> None:
        for size in sizes:
            self._board.count_batch(size)
        for job, result in results:
            if not job.future.done():
                job.future.set_result(result)


def _alike(waiting: deque[Job], most: int) -> list[Job]:
    jobs = [waiting.popleft()]
    while waiting and len(jobs) < min(most, jobs[0].batch) and waiting[0].run == jobs[0].run:
        jobs.append(waiting.popleft())
    return jobs


def _answered(jobs: list[Job]) -> tuple[Results, list[int]]:
    """Return the results, and the sizes of the batches. Whatever one request raises, the others go on."""
    results, ready, sizes, size = Results(), Results(), [], 0
    for job in jobs:
        try:
            ready.append((job, item := job.prepare()))
            size += len(item) if isinstance(item, np.ndarray) else 1
        except Exception as error:
            results.append((job, _without_frames(error)))
        # Running as soon as a batch is full keeps large tensors from piling up.
        if ready and (job is jobs[-1] or size >= job.batch):
            owners, items = zip(*ready, strict=True)
            try:
                results += zip(owners, job.run(items), strict=True)
                sizes.append(size)
            except Exception as error:
                results += [(owner, _without_frames(error)) for owner in owners]
            ready, size = [], 0
    return results, sizes


def _without_frames(error: Exception) -> Exception:
    """A traceback holds the request's body in a reference cycle, until the next collection."""
    if isinstance(error, FmxError):
        error.__traceback__ = error.__cause__ = error.__context__ = None
    return error
