"""What the activations look like on calibration pictures.

One pass serves every range method, the rounding of weights and the ranking of sensitive layers. ONNX Runtime's
calibrators each make a pass of their own, and its histogram ones hold every activation in memory.
"""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.operators import operator_of
from fmx.graph.probe import Probe, by_channel, sample_positions
from fmx.optimizer.least_squares import Moments, damped

# A range ends where clipping costs as much as the finer steps gain. Peaks matter more than their squared error
# shows in some networks, and less in others, so the search tries several.
RANGE_METHODS = {"light clipping": 16.0, "min-max": np.inf, "least squares": 1.0, "heavy clipping": 0.12}

_BINS_PER_OCTAVE = 8
_MAGNITUDES = 2.0 ** (np.arange(-320, 320) / _BINS_PER_OCTAVE)
_DEEPEST_CLIP = 1 / 8  # of the peak
_SAMPLED_POSITIONS = 64  # of each picture, for the covariance
WIDEST_COVARIANCE = 4096  # channels
_AT_ONCE = 2  # pictures; all the values of eight take over a gigabyte in ResNet-50


class Activation:
    """Running statistics of one value."""

    def __init__(self, widest_covariance: int = 0) -> None:
        self.low = self.high = 0.0
        self.channel_peaks = np.zeros(1)
        self._moments, self._widest_covariance = Moments(), widest_covariance
        self._sums = np.zeros((2, 1))  # of each channel's values, and of their squares
        self._positions = self._nonzero = 0
        self._tail = np.zeros(len(_MAGNITUDES))  # how many values have each large magnitude

    def add(self, values: np.ndarray) -> None:
        """Take in an array of pictures, channels and positions."""
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        self._sums = self._sums + np.stack([np.einsum("ncp->c", values), np.einsum("ncp,ncp->c", values, values)])
        self._positions += values.shape[0] * values.shape[2]
        magnitudes = np.abs(values) if self.low < 0 else values
        self.channel_peaks = np.maximum(self.channel_peaks, magnitudes.max(axis=(0, 2)))
        if values.shape[1] <= self._widest_covariance:
            rows = sample_positions(values, _SAMPLED_POSITIONS, np.random.default_rng(self._positions))
            self._moments.add(rows)
        self._nonzero += int(np.count_nonzero(magnitudes > 0))
        tail = magnitudes[magnitudes > _DEEPEST_CLIP * self.peak]
        bins = (np.log2(tail / _MAGNITUDES[0]) * _BINS_PER_OCTAVE).round().clip(0, len(_MAGNITUDES) - 1)
        self._tail += np.bincount(bins.astype(np.intp), minlength=len(_MAGNITUDES))

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)

    @property
    def mean(self) -> np.ndarray:
        return self._sums[0] / self._positions

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self._sums[1] / self._positions - self.mean**2, 0)

    @property
    def covariance(self) -> np.ndarray | None:
        """Of the channels, with added noise: from few rows, they look more predictable than they are."""
        if not self._moments.count:
            return None
        covariance = self._moments.covariance
        return damped(covariance, 0.01 + 0.1 * len(covariance) / self._moments.count)

    def range(self, method: str) -> tuple[float, float]:
        if np.isinf(RANGE_METHODS[method]):
            return self.low, self.high
        limits = self.peak * np.linspace(_DEEPEST_CLIP, 1, 29)
        lows, highs = np.maximum(self.low, -limits), np.minimum(self.high, limits)
        clipping = (np.minimum(_MAGNITUDES, self.peak) - limits[:, None]).clip(0) ** 2 @ self._tail
        rounding = self._nonzero * ((highs - lows) / 255) ** 2 / 12
        best = np.argmin(RANGE_METHODS[method] * clipping + rounding)
        return float(lows[best]), float(highs[best])


def fused_output(value: ir.Value) -> ir.Value:
    """Return the value after the Relu or Clip that an INT8 kernel applies along with its own rounding."""
    follower = graphs.sole_consumer(value)
    return follower.outputs[0] if follower and graphs.is_op(follower, "Relu", "Clip") else value


def sharing_a_range(model: ir.Model, names: Collection[str]) -> list[set[str]]:
    """Group the values that bytes only move between. With ranges of their own, every byte would be requantized."""
    shared = DisjointSet(names)
    for node in model.graph:
        if operator_of(node).int8 == "moves bytes":
            ports = [value.name for value in (*graphs.operands(node), *node.outputs) if value.name in names]
            for name in ports[1:]:
                shared.merge(ports[0], name)
    return shared.subsets()


def observe(
    model: ir.Model,
    batches: Iterable[np.ndarray],
    threads: int,
    widest_covariance: int = WIDEST_COVARIANCE,
    only: Callable[[ir.Value], bool] = lambda _: True,
) -> dict[str, Activation]:
    """Return statistics for every float value, by name."""
    values = [v for node in model.graph for v in node.outputs if v.dtype == ir.DataType.FLOAT and fused_output(v) is v]
    values = list(filter(only, values))
    probe = Probe(model, values, threads=threads)
    mixed = [graphs.operand(node) for node in model.graph if is_dense(node)]
    widest = dict.fromkeys(mixed, widest_covariance)
    if widest_covariance:  # the first layer may read rows of pixels, which are so alike that its errors must cancel
        widest |= dict.fromkeys(mixed[:1], WIDEST_COVARIANCE)
    activations = {graphs.name_of(value): Activation(widest.get(value, 0)) for value in (*model.graph.inputs, *values)}
    with ThreadPoolExecutor(threads) as pool:  # the statistics take longer than the network
        for batch in (each[at : at + _AT_ONCE] for each in batches for at in range(0, len(each), _AT_ONCE)):
            arrays = probe(batch) | {probe.inputs[0]: batch}
            shaped = (_with_channels(array, len(batch)) for array in arrays.values())
            list(pool.map(Activation.add, map(activations.__getitem__, arrays), shaped))
    return activations


def _with_channels(array: np.ndarray, pictures: int) -> np.ndarray:
    """A value that has no part for each picture counts as one channel."""
    is_batch = array.ndim > 1 and (len(array) % pictures if array.ndim == 2 else len(array) - pictures) == 0
    return by_channel(array, pictures, array.shape[1]) if is_batch else array.reshape(1, 1, -1)
