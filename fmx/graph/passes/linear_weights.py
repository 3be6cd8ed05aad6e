"""Store a Gemm's weight with its outputs first, as PyTorch does and as quantization and refitting expect.

    Gemm(x, W)  ->  Gemm(x, W transposed, transB=1)

Fires on the linear layers of a transformer, which onnxsim leaves the other way round.
"""

import onnx_ir as ir

from fmx.graph import graphs


def rewrite(node: ir.Node) -> bool:
    weight = graphs.constant(node, 1) if graphs.is_op(node, "Gemm") else None
    if weight is None or graphs.attribute(node, "transB") or node.graph is None:
        return False
    node.replace_input_with(1, graphs.new_constant(node.graph, f"{node.name}.weight", weight.T))
    node.attributes["transB"] = ir.AttrInt64("transB", 1)
    return True
