"""Factoring a convolution into two thin ones, with no activation between them.

    Conv(x, 3x3)  ~  Conv(Conv(x, 3x1), 1x3)    or    Conv(Conv(x, 3x3), 1x1)

Removing a channel loses all that it carried, while the few channels between the factors mix whatever the logits need.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import BLOCK, is_dense
from fmx.optimizer.least_squares import damped, solve

_EXTRA_LAYER = 0.1  # of the layer's time; measured on ResNet-18 and ResNet-50 in INT8
_RIDGE = 1e-6  # a weight may have a lower rank than the thinnest factor


class _Factor(NamedTuple):
    """The first of the two."""

    cost: float  # its error, and the worth of the time that both take
    weight: np.ndarray  # outputs last
    span: int  # the columns of the kernel that are left to the second


def is_factorable(node: ir.Node) -> bool:
    """Factoring a 1x1 layer does no better than removing channels, and a layer with few inputs is bound by memory."""
    if not (is_dense(node) and node.op_type == "Conv"):
        return False
    weight, _ = graphs.weights(node)
    return weight[0, 0].size > 1 and weight.shape[1] >= BLOCK


def factor(node: ir.Node, mean: np.ndarray, covariance: np.ndarray, effects: np.ndarray, worth: float) -> None:
    """Factor the layer as far as pays, if at all. It keeps its name and its output, as the second factor.

    The moments are those of its patches. An error e in its outputs costs |effects e|^2, and all of its time is `worth`.
    """
    weight, bias = graphs.weights(node)
    outputs, channels, height, width = weight.shape
    metric = np.linalg.qr(effects).R.T
    options = [_first_factor(node, span, covariance, metric, worth) for span in sorted({1, width})]
    first = min(filter(None, options), key=lambda each: each.cost, default=None)
    if first is None or first.cost >= worth:
        return
    whole, taps = weight.reshape(outputs, -1).T, np.kron(first.weight, np.eye(first.span, dtype=np.float32))
    seen = taps.T @ covariance
    second = solve(damped(seen @ taps, _RIDGE), seen @ whole)
    _split(
        node,
        first.weight.T.reshape(-1, channels, height, width // first.span),
        second.T.reshape(outputs, -1, 1, first.span),
        bias + mean @ (whole - taps @ second),
    )


def _first_factor(node: ir.Node, span: int, covariance: np.ndarray, metric: np.ndarray, worth: float) -> _Factor | None:
    """Take the leading directions of the weight, as scaled by its inputs' spread and its outputs' effect."""
    weight, _ = graphs.weights(node)
    outputs, inputs = len(weight), weight[0].size // span
    repeats = graphs.window(node)[1][1] if span > 1 else 1  # the first computes the columns that a stride skips
    time_per_rank = (repeats * inputs + outputs * span) / weight.size
    ranks = np.arange(BLOCK, (1 - _EXTRA_LAYER) / time_per_rank, BLOCK).astype(int)
    if not ranks.size:
        return None

    by_column = covariance.reshape(inputs, span, inputs, span)
    spread = np.einsum("axbx->ab", by_column) / span
    likeness = np.einsum("axay,a->xy", by_column, 1 / np.diag(spread)) / inputs
    # What a low rank leaves out is less smooth than the whole.
    columns = np.linalg.cholesky((likeness + np.eye(span, dtype=np.float32)) / 2)
    scaled = np.tensordot(metric, weight.reshape(outputs, inputs, span), (0, 0)) @ columns
    scaled = scaled.transpose(1, 0, 2).reshape(inputs, -1)
    energies, axes = np.linalg.eigh(scaled.T @ spread @ scaled)
    energies = energies.clip(1e-7 * energies[-1] + 1e-30)

    costs = np.cumsum(energies)[::-1][ranks] + worth * (ranks * time_per_rank + _EXTRA_LAYER)
    rank = ranks[costs.argmin()]
    return _Factor(float(costs.min()), _evened(scaled @ axes[:, -rank:], energies[-rank:]), span)


def _evened(directions: np.ndarray, energies: np.ndarray) -> np.ndarray:
    """In INT8, the channels share one step. This scaling, and then any even mix of them, makes it cost least."""
    mix = np.linalg.qr(np.random.default_rng(0).normal(size=(len(energies), len(energies)))).Q
    mixed = directions / energies**0.25 @ mix
    return (mixed / (np.linalg.norm(mixed, axis=0).mean() + 1e-30)).astype(np.float32)


def _split(node: ir.Node, first: np.ndarray, second: np.ndarray, bias: np.ndarray) -> None:
    """The first factor has no bias, so that the second's padding stands for the picture's."""
    _, strides, gaps, pads = graphs.window(node)
    earlier = graphs.insert(node, "Conv", node.inputs[:1], f"{node.name}/factor").producer()
    assert earlier is not None
    node.replace_input_with(0, earlier.outputs[0])
    later_axes = np.array([False, second.shape[3] > 1])
    for layer, weight, axes in ((earlier, first, ~later_axes), (node, second, later_axes)):
        own_strides, own_gaps = np.where(axes, strides, 1), np.where(axes, gaps, 1)
        own_pads = np.tile(axes, 2) * pads
        graphs.set_integers(
            layer, kernel_shape=weight.shape[2:], strides=own_strides, dilations=own_gaps, pads=own_pads
        )
    graphs.set_weights(earlier, first, np.zeros(len(first)))
    graphs.set_weights(node, second, bias)
