"""Which channels can be removed, and everywhere that each one goes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from fmx.graph import graphs

BLOCK = 16  # the INT8 kernels work on this many output channels at once

_PER_CHANNEL = (
    *graphs.MONOTONIC_ACTIVATIONS, "LeakyRelu", "Elu", "HardSwish", "HardSigmoid", "Erf", "Identity",
    "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool",
)  # fmt: skip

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
    return graphs.is_op(node, *_PER_CHANNEL) or has_channel_parameters(node) or is_flatten(node) or is_spatial_slice


def map_channels(model: ir.Model) -> ChannelMap:
    """Follow the channels through the graph. Those that reach an operator not known here are left alone."""
    widths: list[int] = []
    tied, frozen = DisjointSet(), set[int]()
    layouts: dict[ir.Value, tuple[int, ...]] = {}

    def start(value: ir.Value, prunable: bool) -> None:
        group = len(widths)
        widths.append((*graphs.sizes(value), 0)[0])
        tied.add(group)
        layouts[value] = (group,)
        if not prunable:
            frozen.add(group)

    for value in model.graph.inputs:
        start(value, prunable=False)
    for node in model.graph:
        output, inputs = node.outputs[0], graphs.operands(node)
        known = [layouts[value] for value in inputs if value in layouts]
        shapes = [[widths[group] for group in layout] for layout in known]
        # After a Flatten, a channel spans many columns, which only a dense layer knows how to read.
        plain = all(sum(shape) == (*graphs.sizes(v), 0)[0] > 0 for shape, v in zip(shapes, inputs, strict=False))
        plain = plain and bool(inputs) and inputs[0] in layouts and len(node.outputs) == 1
        scalars = sum(getattr(graphs.constant(node, index), "size", 0) == 1 for index in range(len(node.inputs)))
        same_rank = (
            len({len(graphs.sizes(value)) for value in (*inputs, output) if value in layouts or value is output}) == 1
        )

        if is_dense(node) and inputs[0] in layouts:
            start(output, prunable=True)
        elif plain and _keeps_channels(node):
            layouts[output] = known[0]
        elif plain and graphs.is_op(node, "Concat") and graphs.on_channels(node) and len(known) == len(inputs):
            layouts[output] = sum(known, ())
        elif (
            plain
            and graphs.is_op(node, "Add", "Mul", "Div")
            and len(known) + scalars == 2
            and same_rank
            and shapes[0] == shapes[-1]
        ):
            layouts[output] = known[0]
            for pair in zip(known[0], known[-1], strict=True):
                tied.merge(*pair)
        else:
            frozen.update(group for layout in known for group in layout)
            for value in node.outputs:
                start(value, prunable=False)
    frozen.update(group for value in model.graph.outputs for group in layouts.get(value, ()))

    groups = {tied[group]: widths[group] for group in range(len(widths))}
    prunable = {group for group, width in groups.items() if width > BLOCK} - {tied[group] for group in frozen}
    named = {graphs.name_of(value): tuple(tied[group] for group in layout) for value, layout in layouts.items()}
    readers: dict[str, list[str]] = {}
    for node in filter(is_dense, model.graph):
        if prunable.intersection(named.get(source := graphs.name_of(graphs.operand(node)), ())):
            readers.setdefault(source, []).append(graphs.name_of(node))
    return ChannelMap(groups, tuple(sorted(prunable)), named, readers)
