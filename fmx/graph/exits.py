"""Ending a network early: a new last layer reads the average of a value inside it."""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.appending import Appender, as_output
from fmx.graph.probe import Probe


def possible_exits(model: ir.Model) -> list[ir.Value]:
    """Return the feature maps that a convolution reads, and a transformer's normalised tokens."""
    maps = [graphs.operand(node) for node in model.graph if graphs.is_op(node, "Conv")]
    tokens = [node.outputs[0] for node in model.graph if graphs.is_op(node, "LayerNormalization")]
    values = [each for each in dict.fromkeys(maps) if len(graphs.sizes(each)) == 3 and each.producer()]
    values += [each for each in tokens if len(graphs.sizes(each)) == 2]
    # What an INT8 layer reads is a float in name only.
    values = [each for each in values if not graphs.is_op(each.producer(), "DequantizeLinear")]
    if not (values := [each for each in values if min(graphs.sizes(each)) > 1]):
        return []
    # Some networks fold windows into the batch, which only a run shows.
    seen = Probe(model, values)(np.zeros((1, *graphs.sizes(model.graph.inputs[0])), np.float32))
    return [each for each in values if len(seen[graphs.name_of(each)]) == 1]


def shared_values(ended: ir.Model, whole: ir.Model) -> list[str]:
    """Return the names of the values from which a network can go on, once it has run as far as `ended` does."""
    computed, exits = ir.convenience.create_value_mapping(ended.graph), possible_exits(whole)
    # A transformer's residual stream is what was normalised.
    streams = [
        graphs.operand(node) for each in exits if (node := each.producer()) and node.op_type == "LayerNormalization"
    ]
    return [name for name in dict.fromkeys(map(graphs.name_of, exits + streams)) if name in computed]


def feature_width(value: ir.Value) -> int:
    sizes = graphs.sizes(value)
    return 2 * sizes[1] if len(sizes) == 2 else sizes[0]


def with_pooled(model: ir.Model, names: list[str]) -> ir.Model:
    """Return a copy whose output is the features of those values, side by side."""
    model = model.clone()
    values, add = ir.convenience.create_value_mapping(model.graph), Appender(model.graph, "exit/")
    rows = [_pooled(add, values[name]) for name in names]
    width = sum(feature_width(values[name]) for name in names)
    model.graph.outputs[0] = as_output(add("Concat", *rows, axis=1) if rows[1:] else rows[0], "exit", "batch", width)
    return graphs.tidy(model)


def ended_at(model: ir.Model, name: str, weight: np.ndarray, bias: np.ndarray) -> ir.Model:
    """Return a copy whose logits are that linear layer's, on the features of the named value."""
    model, output = with_pooled(model, [name]), graphs.name_of(model.graph.outputs[0])
    graph = model.graph
    constants = (graphs.new_constant(graph, "exit.weights", each.astype(np.float32)) for each in (weight, bias))
    logits = Appender(graph, "exit/logits ")("Gemm", graph.outputs[0], *constants, transB=1)
    graph.outputs[0] = as_output(logits, output, "batch", len(bias))
    return graphs.tidy(model)


def _pooled(add: Appender, value: ir.Value) -> ir.Value:
    if len(graphs.sizes(value)) == 3:
        return add("Flatten", add("GlobalAveragePool", value))
    # Partway through, the class token has not yet gathered all that the others know.
    return add("Concat", add("Gather", value, 0, axis=1), add("ReduceMean", value, [1], keepdims=0), axis=1)
