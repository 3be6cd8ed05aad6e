"""Replace one activation on each part of a Split with a single one before it.

    Relu(a), Relu(b) where a, b = Split(x)  ->  Split(Relu(x))

Fires where every part goes to the same activation and nowhere else.
"""

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Split") or len(node.outputs) < 2:
        return False
    if not any(graphs.same_activation([reader]) for part in node.outputs for reader in part.consumers()):
        return False
    readers = [reader for part in node.outputs if (reader := graphs.sole_consumer(part))]
    if len(readers) != len(node.outputs) or not graphs.same_activation(readers):
        raise Decline("the parts of a Split do not all go to the same activation alone")
    name = f"{graphs.name_of(node).removesuffix('/Split')}/{readers[0].op_type}"
    node.replace_input_with(0, graphs.copy_before(node, readers[0], graphs.operand(node), name))
    for part, reader in zip(node.outputs, readers, strict=True):
        graphs.substitute(reader.outputs[0], part)
    return True
