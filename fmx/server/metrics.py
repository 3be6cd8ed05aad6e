"""The board, as Prometheus reads it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fmx.server import board


def exposition(rows: np.ndarray) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Totals(rows))
    return generate_latest(registry)


class _Totals(Collector):
    def __init__(self, rows: np.ndarray) -> None:
        self._totals, self._pids = rows.sum(axis=0), [os.getppid(), *rows[:, board.PID].astype(int).tolist()]

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("fmx_requests", "Requests answered", labels=["endpoint", "status"])
        for (endpoint, status), column in board.COUNTS.items():
            if self._totals[column]:
                requests.add_metric([endpoint, str(status)], self._totals[column])
        latency = HistogramMetricFamily("fmx_request_seconds", "Time to answer", labels=["endpoint"])
        for endpoint, column in board.LATENCIES.items():
            latency.add_metric([endpoint], *self._histogram(column, board.LATENCY_BUCKETS))
        batches = HistogramMetricFamily("fmx_batch_size", "Pictures per batch")
        batches.add_metric([], *self._histogram(board.BATCHES, board.BATCH_BUCKETS))
        queue = GaugeMetricFamily("fmx_queue_length", "Requests waiting or running", self._totals[board.PENDING])
        yield from (requests, latency, batches, queue, *self._processes())

    def _histogram(self, first: int, buckets: tuple[float, ...]) -> tuple[list[tuple[str, float]], float]:
        *counts, total = self._totals[first : first + len(buckets) + 2]
        return list(zip(map(floatToGoString, (*buckets, np.inf)), np.cumsum(counts).tolist(), strict=True)), total

    def _processes(self) -> list[Metric]:
        """Memory, processor time and open files are those of all the processes together."""
        each = [list(ProcessCollector(pid=partial(int, pid), registry=None).collect()) for pid in self._pids]
        sums: dict[str, float] = defaultdict(float)
        for family in (family for families in each for family in families):
            sums[family.name] += family.samples[0].value
        for family in (family for family in each[0] if "start_time" not in family.name):
            family.samples[0] = family.samples[0]._replace(value=sums[family.name])
        return each[0]
