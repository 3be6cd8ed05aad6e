"""Flatten nested Concats, so that their values are copied once.

    Concat(a, Concat(b, c))  ->  Concat(a, b, c)

Fires where the inner one works on the same axis and has no other reader.
"""

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Concat"):
        return False
    inputs = graphs.operands(node)
    nested = {value: inner for value in inputs if (inner := value.producer()) and graphs.is_op(inner, "Concat")}
    if not nested:
        return False
    inlined = {
        v: graphs.operands(inner)
        for v, inner in nested.items()
        if _axis(inner) == _axis(node) and graphs.sole_consumer(v)
    }
    if not inlined:
        raise Decline("an inner Concat is on another axis, or is needed elsewhere")
    flat = [part for value in inputs for part in inlined.get(value, [value])]
    graphs.substitute(node.outputs[0], graphs.insert(node, "Concat", flat, graphs.name_of(node), **node.attributes))
    return True


def _axis(node: ir.Node) -> int:
    axis, shape = graphs.attribute(node, "axis"), node.outputs[0].shape
    return int(axis % len(shape) if shape else axis)
