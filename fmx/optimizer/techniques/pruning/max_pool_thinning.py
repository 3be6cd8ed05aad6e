"""Thinning a max pool: on a smooth input, the two ends of a window can stand in for its middle.

With a stride of 2, no window then reads the positions in between, so the layers before the pool need not compute them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.passes import stride_before_pool
from fmx.graph.passes.runner import run_pass
from fmx.graph.probe import Probe, sample_positions
from fmx.optimizer.least_squares import damped, solve
from fmx.optimizer.techniques.pruning.survey import NOISE

_ROWS = 8_000
_SMALLEST_SIDE = 6


@dataclass(frozen=True)
class Thinning:
    """One pool, along one axis."""

    pool: str
    axis: int
    loss: float  # in the logits, in the unit that ranks channels
    halved: frozenset[str]  # the layers that are left with half of their positions


def thin_pool(model: ir.Model, pool: str, axis: int) -> None:
    """Make the pool skip the middle of its window. No shape changes until `stride_before_pool` runs."""
    node = model.graph.node(pool)
    kernel, _, gaps, _ = graphs.window(node)
    kernel[axis] = gaps[axis] = 2
    graphs.set_integers(node, kernel_shape=kernel, dilations=gaps)


def weigh_thinnings(
    model: ir.Model, matrices: Mapping[str, np.ndarray], batches: Sequence[np.ndarray], threads: int
) -> Iterator[Thinning]:
    """Yield each thinning that spares a convolution work. `matrices` are those of `weigh_errors`."""
    for node in filter(graphs.is_plain_max_pool, model.graph):
        pool, output = graphs.name_of(node), graphs.name_of(node.outputs[0])
        if output not in matrices or not (axes := _thinnable_axes(node)):
            continue
        original = Probe(model, [graphs.operand(node), node.outputs[0]], threads=threads)
        values = [original(batch) for batch in batches]
        effects = _rows([each[output] for each in values]) @ matrices[output].T
        for axis in axes:
            trial = model.clone()
            thin_pool(trial, pool, axis)
            thinned = Probe(trial, trial.graph.node(pool).outputs, [graphs.operand(trial.graph.node(pool))], threads)
            loss = _unexplained(_rows([thinned(each)[output] for each in values]), effects)
            run_pass(trial, stride_before_pool.rewrite)
            halved = frozenset(_shrunk(model, trial))
            if any(graphs.has_weights(model.graph.node(name)) for name in halved):
                yield Thinning(pool, axis, loss, halved)


def shortened(milliseconds: Mapping[str, float], thinnings: Collection[Thinning]) -> dict[str, float]:
    return {name: ms / 2 ** sum(name in each.halved for each in thinnings) for name, ms in milliseconds.items()}


def best_thinnings(
    thinnings: Sequence[Thinning], other_loss: Callable[[frozenset[Thinning]], float]
) -> frozenset[Thinning]:
    """Add thinnings while they lower the whole loss. `other_loss` is that of the channels which must go besides."""

    def total(chosen: frozenset[Thinning]) -> float:
        return other_loss(chosen) + sum(each.loss for each in chosen)

    chosen = frozenset[Thinning]()
    while (best := min([chosen, *(chosen | {each} for each in thinnings)], key=total)) != chosen:
        chosen = best
    return chosen


def _thinnable_axes(pool: ir.Node) -> list[int]:
    """Only dense layers are refitted, so an error that flows on through an addition would stay."""
    if not all(is_dense(reader) or graphs.is_op(reader, "MaxPool") for reader in pool.outputs[0].consumers()):
        return []
    kernel, strides, gaps, pads = graphs.window(pool)
    size = np.array(graphs.sizes(graphs.operand(pool))[1:])
    fits = (kernel == 3) & (strides == 2) & (gaps == 1) & (np.maximum(pads[:2], pads[2:]) <= 1)
    return np.flatnonzero(fits & (size >= _SMALLEST_SIDE)).tolist()


def _rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return centred rows of channels, from the same positions in every call."""
    rng, count = np.random.default_rng(0), math.ceil(_ROWS / sum(map(len, arrays)))
    rows = np.concatenate([sample_positions(each.reshape(*each.shape[:2], -1), count, rng) for each in arrays])
    return rows - rows.mean(axis=0, dtype=np.float64)


def _unexplained(rows: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean square that a linear fit leaves, allowing for what it fits by chance."""
    gram = damped(rows.T @ rows, NOISE)
    solution = solve(gram, rows.T @ targets)
    freedom = len(rows) - len(gram)
    return float(((rows @ solution - targets) ** 2).sum() / freedom) if freedom > 0 else math.inf


def _shrunk(before: ir.Model, after: ir.Model) -> Iterator[str]:
    sizes = {node.name: graphs.sizes(node.outputs[0]) for node in after.graph}
    for node in before.graph:
        # A crop takes off one row, where a stride takes half of them.
        if math.prod(sizes[node.name]) < 0.6 * math.prod(graphs.sizes(node.outputs[0])):
            yield graphs.name_of(node)
