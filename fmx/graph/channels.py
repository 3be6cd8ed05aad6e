"""Which channels can be removed, and everywhere that each one goes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from fmx.graph import graphs
from fmx.graph.operators import operator_of

BLOCK = 16  # the INT8 kernels work on this many output channels at once

Kept = Mapping[int, np.ndarray]  # group -> the channels that stay, in order


@dataclass(frozen=True)
class ChannelMap:
    """A group is the output channels of one layer, or of several whose outputs are added or multiplied."""

    widths: dict[int, int]  # by group
    prunable: tuple[int, ...]
    layouts: dict[str, tuple[int, ...]]  # value -> its groups, side by side
    readers: dict[str, list[str]]  # value with a prunable group -> the dense layers that read it

    def width(self, value: str) -> int:
        return sum(self.widths[group] for group in self.layouts[value])

    def offsets(self, value: str) -> list[tuple[int, int]]:
        """Return each group in a value, with the index of its first channel."""
        starts = np.cumsum([0, *(self.widths[group] for group in self.layouts[value])]).tolist()
        return list(zip(self.layouts[value], starts, strict=False))

    def is_sum(self, node: ir.Node) -> bool:
        """Say whether it adds two streams of channels, and no constant."""
        return graphs.is_op(node, "Add") and all(value.name in self.layouts for value in graphs.operands(node))

    def indices(self, value: str, kept: Kept) -> np.ndarray:
        return np.concatenate([start + kept.get(g, np.arange(self.widths[g])) for g, start in self.offsets(value)])


def is_dense(node: ir.Node) -> bool:
    """Say whether every output channel is a weighted sum of every input channel."""
    return graphs.has_weights(node) and graphs.attribute(node, "group", 1) == 1


def has_channel_parameters(node: ir.Node) -> bool:
    """Say whether this is a depthwise convolution or a BatchNorm: each constant has one row per channel."""
    if graphs.is_op(node, "BatchNormalization"):
        return len(node.outputs) == 1 and all(graphs.constant(node, index) is not None for index in range(1, 5))
    if not graphs.has_weights(node) or is_dense(node):
        return False
    return bool(graphs.weights(node)[0].shape[:2] == (graphs.attribute(node, "group"), 1))


def is_flatten(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Flatten", "Reshape"):
        return False
    size = math.prod(graphs.sizes(graphs.operand(node)))
    return size > 0 and graphs.sizes(node.outputs[0]) == (size,)


def _keeps_channels(node: ir.Node) -> bool:
    axes = graphs.constant(node, 3) if graphs.is_op(node, "Slice") else None
    is_spatial_slice = axes is not None and bool((axes >= 2).all())
    return operator_of(node).keeps_channels or has_channel_parameters(node) or is_flatten(node) or is_spatial_slice


def map_channels(model: ir.Model, through_depthwise: bool = True) -> ChannelMap:
    """Follow the channels through the graph. Those that reach an operator not known here are left alone.

    A depthwise layer's outputs are cut with its inputs, but can be scaled apart from them.
    """
    flow = _Flow(through_depthwise)
    for value in model.graph.inputs:
        flow.start(value, prunable=False)
    for node in model.graph:
        flow.follow(node)
    flow.freeze(model.graph.outputs)

    tied = flow.tied
    widths = {tied[group]: width for group, width in enumerate(flow.widths)}
    prunable = {group for group, width in widths.items() if width > BLOCK} - {tied[group] for group in flow.frozen}
    named = {graphs.name_of(value): tuple(tied[group] for group in layout) for value, layout in flow.layouts.items()}
    readers: dict[str, list[str]] = {}
    for node in filter(is_dense, model.graph):
        if prunable.intersection(named.get(source := graphs.name_of(graphs.operand(node)), ())):
            readers.setdefault(source, []).append(graphs.name_of(node))
    return ChannelMap(widths, tuple(sorted(prunable)), named, readers)


class _Flow:
    """The groups of channels that have been met so far, and which of them must be cut together, or not at all."""

    def __init__(self, through_depthwise: bool) -> None:
        self._through_depthwise = through_depthwise
        self.widths: list[int] = []
        self.tied, self.frozen = DisjointSet(), set[int]()
        self.layouts: dict[ir.Value, tuple[int, ...]] = {}

    def start(self, value: ir.Value, prunable: bool) -> None:
        group = len(self.widths)
        self.widths.append(graphs.channel_count(value))
        self.tied.add(group)
        self.layouts[value] = (group,)
        if not prunable:
            self.frozen.add(group)

    def freeze(self, values: Iterable[ir.Value]) -> None:
        self.frozen.update(group for value in values for group in self.layouts.get(value, ()))

    def follow(self, node: ir.Node) -> None:
        output, inputs = node.outputs[0], graphs.operands(node)
        flowing = [value for value in inputs if value in self.layouts]
        starts_with_channels = bool(flowing) and flowing[0] is inputs[0]
        is_plain = starts_with_channels and len(node.outputs) == 1 and all(map(self._is_unflattened, flowing))
        is_depthwise = is_plain and graphs.has_weights(node) and has_channel_parameters(node)
        if (is_dense(node) and starts_with_channels) or (is_depthwise and not self._through_depthwise):
            self.start(output, prunable=True)
        elif is_plain and _keeps_channels(node):
            self.layouts[output] = self.layouts[flowing[0]]
        elif is_plain and graphs.is_op(node, "Concat") and graphs.on_channels(node) and flowing == inputs:
            self.layouts[output] = tuple(group for value in flowing for group in self.layouts[value])
        elif is_plain and self._is_channelwise_arithmetic(node, flowing):
            self.layouts[output] = self.layouts[flowing[0]]
            for pair in zip(self.layouts[flowing[0]], self.layouts[flowing[-1]], strict=True):
                self.tied.merge(*pair)
        else:
            self.freeze(flowing)
            for value in node.outputs:
                self.start(value, prunable=False)

    def _group_widths(self, value: ir.Value) -> list[int]:
        return [self.widths[group] for group in self.layouts[value]]

    def _is_unflattened(self, value: ir.Value) -> bool:
        """After a Flatten, a channel spans many columns, which only a dense layer knows how to read."""
        channels = graphs.channel_count(value)
        return channels > 0 and channels == sum(self._group_widths(value))

    def _is_channelwise_arithmetic(self, node: ir.Node, flowing: list[ir.Value]) -> bool:
        """Say whether it combines two values whose groups line up, or one value and a single number."""
        if not graphs.is_op(node, "Add", "Mul", "Div"):
            return False
        constants = [graphs.constant(node, index) for index in range(len(node.inputs))]
        scalars = sum(array is not None and array.size == 1 for array in constants)
        ranks = {len(graphs.sizes(value)) for value in (*flowing, node.outputs[0])}
        lines_up = self._group_widths(flowing[0]) == self._group_widths(flowing[-1])
        return len(flowing) + scalars == 2 and len(ranks) == 1 and lines_up
