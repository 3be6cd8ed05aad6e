"""Move an activation past a MaxPool that shrinks its input, so that it has fewer values to work on.

    MaxPool(Relu(x))  ->  Relu(MaxPool(x))

This holds for any function that never decreases. It fires unless the activation follows a convolution, an
addition or a BatchNorm, where ONNX Runtime fuses it and it costs nothing.
"""

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "MaxPool") or max(graphs.attribute(node, "strides", (1,))) == 1:
        return False
    value = graphs.operand(node)
    activation = value.producer()
    if activation is None or not graphs.same_activation([activation]):
        return False
    source = graphs.operand(activation)
    if graphs.is_op(source.producer(), "Conv", "Add", "BatchNormalization"):
        return False
    if not graphs.sole_consumer(value) or len(node.outputs) > 1:
        raise Decline("the activation, or the pool's indices, are needed elsewhere")
    pooled = graphs.copy_before(node, node, source, graphs.name_of(node))
    graphs.substitute(node.outputs[0], graphs.copy_before(node, activation, pooled, graphs.name_of(activation)))
    return True
