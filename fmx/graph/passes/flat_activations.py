"""Leave tokens folded into the batch between two linear layers, so that the channels there can be followed.

    Gemm -> Reshape -> activation -> Reshape -> Gemm  =>  Gemm -> activation -> Gemm

Fires on the MLP of a transformer or a ConvNeXt, whatever its elementwise activation.
"""

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.operators import operator_of


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Reshape") or not graphs.is_op(graphs.operand(node).producer(), "Gemm"):
        return False
    rows, unfolded = graphs.operand(node), node.outputs[0]
    folding, inside = reader_after_activation(unfolded)
    if folding is None or not graphs.is_op(folding, "Reshape"):
        return False
    if graphs.sizes(folding.outputs[0]) != graphs.sizes(rows):
        return False
    unfolded.replace_all_uses_with(rows)
    folding.outputs[0].replace_all_uses_with(graphs.operand(folding))
    for value in inside[1:]:
        value.shape = rows.shape
    return True


def reader_after_activation(source: ir.Value) -> tuple[ir.Node | None, list[ir.Value]]:
    """Return the one node that reads an activation of `source`, if nothing else does, and the values up to it."""
    activation = elementwise_after(source)
    inside = [source, *(each.outputs[0] for each in activation)]
    readers = {reader for value in inside for reader in value.consumers()} - set(activation)
    is_closed = activation and len(readers) == 1 and not any(value.is_graph_output() for value in inside)
    return readers.pop() if is_closed else None, inside


def elementwise_after(source: ir.Value) -> list[ir.Node]:
    """Return, in order, the nodes that compute each number from the same number of `source` alone."""
    assert source.graph is not None
    values, nodes = {source}, []
    for node in source.graph:
        others = [graphs.constant(node, index) for index, v in enumerate(node.inputs) if v and v not in values]
        takes_numbers = all(each is not None and each.size == 1 and each.ndim <= 1 for each in others)
        if operator_of(node).is_elementwise and values.intersection(node.inputs) and takes_numbers:
            values.add(node.outputs[0])
            nodes.append(node)
    return nodes
