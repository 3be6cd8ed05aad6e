"""The numbers that hold for the server as a whole, in shared memory. Each worker writes only its own row."""

import os
from bisect import bisect_left
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np

ENDPOINTS = ("predict", "infer", "ready", "model_metadata", "live", "server_metadata", "metrics", "static")
STATUSES = (200, 400, 401, 404, 408, 413, 415, 499, 500, 503)
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
BATCH_BUCKETS = tuple(2**n for n in range(9))

# The columns. A histogram has one for each bucket, one for what is past them all, and one for the sum.
PENDING, BUFFERED, OPEN, PID, BATCHES = range(5)
_GAUGES = (PENDING, BUFFERED, OPEN)
_FIRST_COUNT = BATCHES + len(BATCH_BUCKETS) + 2
_FIRST_LATENCY = _FIRST_COUNT + len(ENDPOINTS) * len(STATUSES)
COUNTS = {
    (endpoint, status): _FIRST_COUNT + e * len(STATUSES) + s
    for e, endpoint in enumerate(ENDPOINTS)
    for s, status in enumerate(STATUSES)
}
LATENCIES = {endpoint: _FIRST_LATENCY + e * (len(LATENCY_BUCKETS) + 2) for e, endpoint in enumerate(ENDPOINTS)}
_WIDTH = max(LATENCIES.values()) + len(LATENCY_BUCKETS) + 2


class Board:
    def __init__(self, workers: int) -> None:
        self._shared = RawArray("d", workers * _WIDTH)

    def take(self, row: int) -> None:
        """Make a row this process's own. A dead worker's counts stay in it, but not its unfinished requests."""
        self.row = row
        self._all: Any = memoryview(self._shared).cast("B").cast("d")
        self._own = self._all[row * _WIDTH : (row + 1) * _WIDTH]
        self._columns = {column: self._all[column::_WIDTH] for column in _GAUGES}
        self._own[PID] = os.getpid()
        for column in _GAUGES:
            self._own[column] = 0

    def add(self, column: int, amount: int) -> None:
        self._own[column] += amount

    def total(self, column: int) -> float:
        return sum(self._columns[column])

    def count_request(self, endpoint: str, status: int, seconds: float) -> None:
        self._own[COUNTS[endpoint, status]] += 1
        self._observe(LATENCIES[endpoint], LATENCY_BUCKETS, seconds)

    def count_batch(self, pictures: int) -> None:
        self._observe(BATCHES, BATCH_BUCKETS, pictures)

    def rows(self) -> np.ndarray:
        return np.array(self._all).reshape(-1, _WIDTH)

    def _observe(self, first: int, buckets: tuple[float, ...], value: float) -> None:
        self._own[first + bisect_left(buckets, value)] += 1
        self._own[first + len(buckets) + 1] += value
