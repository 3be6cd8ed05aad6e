"""What the activations look like on calibration pictures.

One pass serves every range method, the bias correction and the ranking of sensitive layers. ONNX Runtime's
calibrators each make a pass of their own, and its histogram ones hold every activation in memory.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.export import graphs
from fmx.export.probe import Probe

# A range ends at this quantile of the pictures' own extremes. Clipping the rare peaks leaves finer steps.
RANGE_METHODS = {"min-max": 1.0, "median peak": 0.5}


@dataclass(frozen=True)
class Activation:
    lows: np.ndarray  # per picture
    highs: np.ndarray
    mean: np.ndarray  # per channel
    variance: np.ndarray

    def range(self, method: str) -> tuple[float, float]:
        quantile = RANGE_METHODS[method]
        return min(0.0, float(np.quantile(self.lows, 1 - quantile))), max(0.0, float(np.quantile(self.highs, quantile)))


def fused_output(value: ir.Value) -> ir.Value:
    """Return the value after the Relu or Clip that an INT8 kernel applies along with its own rounding."""
    follower = graphs.sole_consumer(value)
    return follower.outputs[0] if follower and graphs.is_op(follower, "Relu", "Clip") else value


def observe(model: ir.Model, batches: Iterable[np.ndarray], threads: int) -> dict[str, Activation]:
    """Return statistics for every float value, by name. The batches must all have one size."""
    values = [v for node in model.graph for v in node.outputs if v.dtype == ir.DataType.FLOAT and fused_output(v) is v]
    probe = Probe(model, values, threads=threads)
    seen = defaultdict(list)
    for batch in batches:
        for name, array in (probe(batch) | {probe.inputs[0]: batch}).items():
            is_batch = array.ndim > 1 and len(array) == len(batch)
            by_channel = array.reshape(len(array), array.shape[1], -1) if is_batch else array.reshape(1, 1, -1)
            positions = by_channel.shape[0] * by_channel.shape[2]
            mean = np.einsum("ncp->c", by_channel) / positions
            square = np.einsum("ncp,ncp->c", by_channel, by_channel) / positions
            seen[name].append((by_channel.min((1, 2)), by_channel.max((1, 2)), mean, square))
    activations = {}
    for name, records in seen.items():
        lows, highs, means, squares = zip(*records, strict=True)
        mean, square = np.mean(means, axis=0), np.mean(squares, axis=0)
        activations[name] = Activation(
            np.concatenate(lows), np.concatenate(highs), mean, np.maximum(square - mean**2, 0)
        )
    return activations
