"""Replace one activation on each input of a Concat with a single one after it.

    Concat(Relu(a), Relu(b))  ->  Relu(Concat(a, b))

Fires where two or more activations can go. Since Relu(Relu(c)) = Relu(c), an input that is known to be
non-negative may keep its own Relu, or have none.
"""

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Concat"):
        return False
    inputs = graphs.operands(node)
    movable = {
        value: producer
        for value in inputs
        if (producer := value.producer()) and graphs.same_activation([producer]) and graphs.sole_consumer(value)
    }
    if len(movable) < 2:
        return False
    activations = list(movable.values())
    if not graphs.same_activation(activations):
        raise Decline("the branches end in different activations")
    if not all(value in movable or (activations[0].op_type == "Relu" and _is_rectified(value)) for value in inputs):
        raise Decline("a branch has no activation, or its activation is needed elsewhere")

    raw = [graphs.operand(movable[value]) if value in movable else value for value in inputs]
    joined = graphs.insert(node, "Concat", raw, graphs.name_of(node), **node.attributes)
    name = f"{graphs.name_of(node).removesuffix('/Concat')}/{activations[0].op_type}"
    graphs.substitute(node.outputs[0], graphs.copy_before(node, activations[0], joined, name))
    return True


def _is_rectified(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is not None and graphs.is_op(producer, "MaxPool", "Split") and value.dtype == ir.DataType.FLOAT:
        return _is_rectified(graphs.operand(producer))
    return graphs.is_op(producer, "Relu")
