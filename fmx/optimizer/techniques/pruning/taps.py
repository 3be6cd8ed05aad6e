"""Thinning a kernel: on a smooth input, some of its rows and columns can stand in for the others."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.optimizer.least_squares import solve


def thin(node: ir.Node, covariance: np.ndarray, worth: float) -> np.ndarray:
    """Give the node the grid of taps that pays best, and return which columns of its flattened weight remain.

    `covariance` is that of its patches. `worth` is the share of its output's variance that all of its time is worth.
    """
    weight, bias = graphs.weights(node)
    columns = np.arange(weight[0].size).reshape(weight.shape[1:])
    cross = covariance @ weight.reshape(len(weight), -1).T

    def on_grid(kernels: np.ndarray, grid: tuple[range, range]) -> np.ndarray:
        return kernels.take(grid[0], axis=-2).take(grid[1], axis=-1)

    def stand_ins(kept: np.ndarray) -> np.ndarray:
        if len(kept) == columns.size:
            return weight.reshape(len(weight), -1).T
        return solve(covariance[np.ix_(kept, kept)], cross[kept])

    def explained(grid: tuple[range, range]) -> float:
        kept = on_grid(columns, grid).ravel()
        return float((cross[kept] * stand_ins(kept)).sum())

    _, _, gaps, pads = graphs.window(node)
    choices = [list(_subsets(weight.shape[2 + axis], gaps[axis], *pads[axis::2])) for axis in (0, 1)]
    scores = {(rows, cols): explained((rows, cols)) for rows, cols in product(*choices)}
    per_tap = worth * max(scores.values()) / columns[0].size
    grid = max(scores, key=lambda each: scores[each] - per_tap * len(each[0]) * len(each[1]))

    for axis, taps in enumerate(grid):
        pads[axis] -= taps[0] * gaps[axis]
        pads[axis + 2] -= (weight.shape[2 + axis] - 1 - taps[-1]) * gaps[axis]
        gaps[axis] *= taps.step
    graphs.set_integers(node, pads=pads, dilations=gaps, kernel_shape=map(len, grid))
    kept = on_grid(columns, grid)
    graphs.set_weights(node, stand_ins(kept.ravel()).T.reshape(-1, *kept.shape), bias)
    return kept.ravel()


def _subsets(size: int, gap: int, before: int, after: int) -> Iterator[range]:
    """Yield evenly spaced taps along one axis, all of them first. An end tap can go only if padding can go with it."""
    for step, first, spare in product((1, 2), (0, 1), (0, 1)):
        taps = range(first, size - spare, step)
        if taps and taps[-1] == size - 1 - spare and first * gap <= before and spare * gap <= after:
            yield taps
