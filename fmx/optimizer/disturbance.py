"""A quick measure of how far a change moves a graph's logits, for ranking many small changes."""

import numpy as np
import onnx_ir as ir

from fmx.graph.probe import Probe
from fmx.optimizer.workbench import Workbench

_BATCHES, _AT_ONCE = 4, 4  # more pictures at once fall out of the cache


class Disturbance:
    def __init__(self, bench: Workbench, graph: ir.Model) -> None:
        self.batch, self._threads = np.concatenate(list(bench.range_batches[:_BATCHES])), bench.trials.threads
        self._expected = self._logits(graph)

    def __call__(self, changed: ir.Model) -> float:
        return float(np.var(self._logits(changed) - self._expected, axis=0).sum())

    def _logits(self, graph: ir.Model) -> np.ndarray:
        probe = Probe(graph, list(graph.graph.outputs), threads=self._threads)
        return np.concatenate([probe(part).popitem()[1] for part in np.split(self.batch, len(self.batch) // _AT_ONCE)])
