"""Parallel sessions for bulk work."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fmx.runtime.bulk_settings import Plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import Session

if TYPE_CHECKING:
    from fmx.data.datasets import Dataset

Job = TypeVar("Job")
Result = TypeVar("Result")


class SessionPool:
    """Runs up to `plan.sessions` batches at once, each on the thread that brings it."""

    def __init__(self, first: Session, plan: Plan) -> None:
        self.plan = plan
        self.workers = max(first.threads, plan.sessions)  # on a GPU, all but one are decoding at any time
        self._idle: SimpleQueue[Session] = SimpleQueue()
        session = first if (first.threads, first.nhwc) == (plan.threads, plan.nhwc) else None
        for _ in range(plan.sessions):
            session = session or open_session(first.model, first.device, plan.threads, plan.nhwc)
            self._idle.put(session)
            self._last = session
            # Without threads of its own, one session can serve every caller.
            if plan.threads > 1 or not session.runs_callers_in_parallel:
                session = None

    def run(self, batch: np.ndarray) -> np.ndarray:
        return self._on_idle_session(Session.run, batch)

    def run_all(self, batch: np.ndarray) -> np.ndarray:
        return self._on_idle_session(Session.run_all, batch)

    def _on_idle_session(self, run: Callable[[Session, np.ndarray], np.ndarray], batch: np.ndarray) -> np.ndarray:
        session = self._idle.get()
        try:
            return run(session, batch)
        finally:
            self._idle.put(session)

    def outputs(self, pictures: "Dataset", run: Callable[[np.ndarray], np.ndarray] | None = None) -> np.ndarray:
        """Return what `run` gives, by default the scores, for pictures that are all readable."""
        card = self._last.model.card
        assert card is not None and card.preprocessing is not None
        recipe = card.preprocessing
        batches = pictures.batches(self.plan.batch)
        return np.concatenate(list(self.map(lambda batch: (run or self.run)(batch.tensor(recipe)), batches)))

    def warm_up(self) -> None:
        self._last.warm_up(self.plan.batch)

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Yield results in order. Only a few jobs are taken ahead, so memory stays flat."""
        executor = ThreadPoolExecutor(self.workers, "fmx")
        pending: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                pending.append(executor.submit(work, job))
                if len(pending) > 3 * self.workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)
