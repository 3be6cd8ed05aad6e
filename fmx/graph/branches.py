"""Branches that a network can often do without: the `f` in `x + f(x)`, and in `x * f(x)` all but its mean."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.layer_table import describe


def gate_index(node: ir.Node) -> int | None:
    """Return which input is the scale, if this is a Mul that scales a map's channels, as squeeze-excite does."""
    if not graphs.is_op(node, "Mul"):
        return None
    for index, (gate, gated) in enumerate((graphs.operands(node), graphs.operands(node)[::-1])):
        is_scale = graphs.sizes(gate) == (graphs.channel_count(gated), 1, 1) != graphs.sizes(gated)  # or it is a swish
        if is_scale and _comes_from(gate, gated):
            return index
    return None


def gates(model: ir.Model) -> dict[str, int]:
    """Return each Mul that scales channels for a dense layer, and which input is the scale."""
    return {
        graphs.name_of(node): index
        for node in model.graph
        if (index := gate_index(node)) is not None
        if (reader := graphs.sole_consumer(node.outputs[0])) and is_dense(reader)
    }


def residual_branches(model: ir.Model) -> dict[str, int]:
    """Return each Add that joins a branch to the value that it was computed from, and which input is the branch."""
    joins = [model.graph.node(block.join) for block in describe(model)[1] if block.kind == "residual"]
    return {
        graphs.name_of(node): index
        for node in joins
        for index, (branch, skip) in enumerate((graphs.operands(node), graphs.operands(node)[::-1]))
        if graphs.sizes(skip) == graphs.sizes(node.outputs[0]) and _comes_from(branch, skip)
    }


def without(model: ir.Model, joins: Collection[str], means: Mapping[str, np.ndarray]) -> ir.Model:
    """Return a copy without those branches. One that has a mean leaves that behind."""
    branches, model = residual_branches(model) | gates(model), model.clone()
    for name in joins:
        node = model.graph.node(name)
        if node.op_type == "Mul":
            weight, bias = graphs.weights(reader := node.outputs[0].consumers()[0])
            graphs.set_weights(reader, weight * means[name], bias)
            reader.replace_input_with(0, node.inputs[1 - branches[name]])
            continue
        if name in means:
            node.replace_input_with(branches[name], graphs.new_constant(model.graph, f"{name}.mean", means[name]))
            continue
        skip, output = graphs.operand(node, 1 - branches[name]), node.outputs[0]
        follower = graphs.sole_consumer(output)
        is_repeat = follower and graphs.is_op(follower, "Relu") and graphs.is_op(skip.producer(), "Relu")
        (follower.outputs[0] if follower and is_repeat else output).replace_all_uses_with(skip)
    return graphs.tidy(model)


def _comes_from(value: ir.Value, source: ir.Value) -> bool:
    seen, pending = {value}, [value]
    while pending and source not in seen:
        node = pending.pop().producer()
        fresh = set(graphs.operands(node)) - seen if node else set()
        seen |= fresh
        pending += fresh
    return source in seen and source is not value
