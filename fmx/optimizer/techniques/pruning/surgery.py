"""Cutting channels out of a graph."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import ChannelMap, Kept, has_channel_parameters, is_dense, is_flatten
from fmx.optimizer.least_squares import solve


@dataclass(frozen=True)
class Spread:
    """Of the channels of one value, with the noise that they are taken to have."""

    mean: np.ndarray
    covariance: np.ndarray


def absorb(node: ir.Node, moments: Spread, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the layer's weight (outputs, kept, taps) and bias, with the kept channels standing in for the rest."""
    weight, bias = graphs.weights(node)
    taps = weight.reshape(len(weight), len(moments.mean), -1)
    covariance = moments.covariance
    prediction = solve(covariance[np.ix_(kept, kept)], covariance[kept])
    absorbed = prediction.astype(np.float32) @ taps
    return absorbed, bias + taps.sum(2) @ moments.mean - absorbed.sum(2) @ moments.mean[kept]


def cut(model: ir.Model, channels: ChannelMap, moments: Mapping[str, Spread], kept: Kept) -> ir.Model:
    """Return a copy that has only the kept channels."""
    model = model.clone()
    for node in list(model.graph):
        source, output = graphs.name_of(graphs.operand(node)) if node.inputs else "", graphs.name_of(node.outputs[0])
        if is_dense(node) and source in channels.layouts:
            weight, bias = graphs.weights(node)
            if source in moments:
                absorbed, bias = absorb(node, moments[source], channels.indices(source, kept))
                weight = absorbed.reshape(len(weight), -1, *weight.shape[2:])
            rows = channels.indices(output, kept)
            graphs.set_weights(node, weight[rows], bias[rows])
        elif not kept.keys() & channels.layouts[output]:
            continue
        elif has_channel_parameters(node):
            _cut_parameters(node, channels.indices(output, kept))
        elif is_flatten(node):  # a Reshape has the old width written into it
            graphs.substitute(node.outputs[0], graphs.insert(node, "Flatten", node.inputs[:1], graphs.name_of(node)))
            model.graph.remove(node, safe=True)
    graphs.forget_shapes(model)
    return graphs.tidy(model)


def _cut_parameters(node: ir.Node, rows: np.ndarray) -> None:
    assert node.graph is not None
    for index in range(1, len(node.inputs)):
        if (array := graphs.constant(node, index)) is not None:
            node.replace_input_with(index, graphs.new_constant(node.graph, f"{node.name}.{index}", array[rows]))
    if node.op_type == "Conv":
        node.attributes["group"] = ir.AttrInt64("group", len(rows))
