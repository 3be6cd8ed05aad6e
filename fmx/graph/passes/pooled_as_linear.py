"""Write a large convolution of one position as a linear layer, whose INT8 kernel can give floats.

    Conv(x of 1x1)  ->  Reshape(Gemm(Reshape(x)))

Fires on the wider squeeze-excite layers, and on the head of timm's MobileNets.
"""

import math

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.layer_table import rows_per_picture
from fmx.graph.passes.pointwise_as_linear import as_linear, is_pointwise, reshaped

_FEWEST_WEIGHTS = 40_000  # fewer are read in less time than rounding the input takes


def rewrite(node: ir.Node) -> bool:
    if not (is_pointwise(node) and is_large_pooled_layer(node)):
        return False
    outputs, inputs = graphs.weights(node)[0].shape[:2]
    # With 0 the batch keeps its name, without which ONNX Runtime fuses no later sum into its convolution.
    rows = as_linear(node, reshaped(node, graphs.operand(node), [0, inputs]))
    graphs.substitute(node.outputs[0], reshaped(node, rows, [0, outputs, 1, 1]))
    return True


def is_large_pooled_layer(node: ir.Node) -> bool:
    return is_dense(node) and is_pooled(graphs.operand(node)) and graphs.weights(node)[0].size >= _FEWEST_WEIGHTS


def is_pooled(value: ir.Value) -> bool:
    """Say whether it has one position for each picture."""
    return rows_per_picture(value) * math.prod(graphs.sizes(value)[1:]) == 1
