"""Ordering all channels by the loss that removing them causes, per unit of time that it saves."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import BLOCK, ChannelMap, Kept, is_dense
from fmx.optimizer.techniques.pruning.surgery import Spread

_WAITING = 64  # outer products
_NEARBY = 0.05  # of a speedup


class CostModel:
    """Scales each layer's measured time by the shares of its input and output channels that remain."""

    def __init__(self, model: ir.Model, channels: ChannelMap, milliseconds: Mapping[str, float]) -> None:
        nodes = [node for node in model.graph if node.name in milliseconds]
        self._names, self._groups = [graphs.name_of(node) for node in nodes], channels.prunable
        self._ms = np.array([milliseconds[name] for name in self._names])
        self._fixed_ms = sum(milliseconds.values()) - self._ms.sum()
        self._widths = np.array([channels.widths[group] for group in channels.prunable])

        def shares(value: ir.Value) -> np.ndarray:
            name = graphs.name_of(value)
            return np.array([channels.layouts[name].count(g) for g in channels.prunable]) / max(1, channels.width(name))

        self._outputs = np.array([shares(node.outputs[0]) for node in nodes])
        self._inputs = np.array(
            [shares(graphs.operand(node)) if is_dense(node) else 0 * self._widths for node in nodes]
        )

    def total(self, counts: np.ndarray) -> float:
        inputs, outputs = self._remaining(counts)
        return float(self._fixed_ms + (self._ms * inputs * outputs).sum())

    def time_shares(self, kept: Kept) -> dict[str, float]:
        """Return each layer's share of the pruned network's time."""
        counts = np.array([len(kept.get(g, range(width))) for g, width in zip(self._groups, self._widths, strict=True)])
        inputs, outputs = self._remaining(counts)
        return dict(zip(self._names, (self._ms * inputs * outputs / self.total(counts)).tolist(), strict=True))

    def per_channel(self, counts: np.ndarray) -> np.ndarray:
        inputs, outputs = self._remaining(counts)
        return (self._ms * outputs) @ self._inputs + (self._ms * inputs) @ self._outputs + 1e-12

    def _remaining(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        removed = self._widths - counts
        return 1 - self._inputs @ removed, 1 - self._outputs @ removed


class _Downdated:
    """A symmetric matrix that loses outer products. They wait and go together: one at a time is bound by memory."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._matrix, self.diagonal = matrix, np.diag(matrix).copy()
        self._left, self._right = np.empty((2, _WAITING, len(matrix)))
        self._count = 0

    def row(self, index: int) -> np.ndarray:
        return self._matrix[index] - self._left[: self._count, index] @ self._right[: self._count]

    def subtract(self, left: np.ndarray, right: np.ndarray) -> None:
        if self._count == _WAITING:
            self._matrix -= self._left.T @ self._right
            self._count = 0
        self._left[self._count], self._right[self._count] = left, right
        self.diagonal -= left * right
        self._count += 1


class _Elimination:
    """Backward elimination on one value, where the remaining channels stand in for each removed one."""

    def __init__(self, moments: Spread, matrix: np.ndarray) -> None:
        root = matrix.astype(np.float64)
        self._precision, self._costs = _Downdated(np.linalg.inv(moments.covariance)), _Downdated(root.T @ root)
        self.losses = self._losses()

    def remove(self, channel: int) -> None:
        precision, costs = self._precision.row(channel), self._costs.row(channel)
        stand_in = precision / precision[channel]
        self._precision.subtract(precision, stand_in)
        self._costs.subtract(costs, stand_in)
        self._costs.subtract(stand_in, costs - costs[channel] * stand_in)
        self.losses = self._losses()

    def _losses(self) -> np.ndarray:
        return self._costs.diagonal.clip(0) / np.maximum(self._precision.diagonal, 1e-30)


class Ranking:
    """The greedy order of removal, from the whole network down to one block of channels per layer."""

    def __init__(
        self, channels: ChannelMap, moments: Mapping[str, Spread], matrices: Mapping[str, np.ndarray], cost: CostModel
    ) -> None:
        self._groups, self.cost = channels.prunable, cost
        self._widths = np.array([channels.widths[group] for group in self._groups])
        self._removed: list[list[int]] = [[] for _ in self._groups]
        self._steps = [self._widths]  # the channel counts after each removal, in whole blocks
        self._losses = [0.0]  # by step: the sum so far

        values = {name: _Elimination(moments[name], matrices[name]) for name in channels.readers}
        places = [
            [(name, at) for name in values for g, at in channels.offsets(name) if g == group] for group in self._groups
        ]

        def cheapest(index: int) -> tuple[float, int]:
            width = self._widths[index]
            losses = sum((values[name].losses[at : at + width] for name, at in places[index]), np.zeros(width))
            losses[self._removed[index]] = np.inf
            return float(losses.min()), int(losses.argmin())

        neighbours = [[i for i, other in enumerate(places) if dict(own).keys() & dict(other).keys()] for own in places]
        offers, counts, lost = [cheapest(index) for index in range(len(places))], self._widths.copy(), 0.0
        while (open_groups := np.flatnonzero(counts > BLOCK)).size:
            prices = np.array([loss for loss, _ in offers]) / cost.per_channel(counts)
            index = int(open_groups[prices[open_groups].argmin()])
            lost, channel = lost + offers[index][0], offers[index][1]
            self._removed[index].append(channel)
            counts[index] -= 1
            for name, at in places[index]:
                values[name].remove(at + channel)
            for other in {index, *neighbours[index]}:
                offers[other] = cheapest(other)
            blocks = (counts + BLOCK // 2) // BLOCK * BLOCK
            rounded = np.where(self._widths - counts <= np.abs(blocks - counts), self._widths, blocks)
            if (rounded != self._steps[-1]).any():
                self._steps.append(rounded)
                self._losses.append(lost)
        self._speedups = [cost.total(self._widths) / cost.total(step) for step in self._steps]

    @property
    def greatest_speedup(self) -> float:
        return self._speedups[-1]

    def loss_at(self, speedup: float) -> float:
        return float(np.interp(speedup, self._speedups, self._losses))

    def price_at(self, speedup: float) -> float:
        """Return what saving a little more time would lose, per share of the time that is left."""
        speedup = min(speedup, self.greatest_speedup)
        return (self.loss_at(speedup * (1 + _NEARBY)) - self.loss_at(speedup / (1 + _NEARBY))) / (2 * _NEARBY)

    def rounded_up(self, speedup: float) -> float:
        """Channels go in whole blocks, and one block can be a tenth of the time."""
        return next((each for each in self._speedups if each >= speedup), self.greatest_speedup)

    def keep_for(self, speedup: float) -> Kept:
        """Return the channels to keep for this estimated speedup."""
        counts = self._steps[self._speedups.index(self.rounded_up(speedup))]
        return {
            group: np.setdiff1d(np.arange(width), removed[: width - count])
            for group, width, count, removed in zip(self._groups, self._widths, counts, self._removed, strict=True)
            if count < width
        }
