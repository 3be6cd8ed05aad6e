"""Make zeros of weights that decay has all but erased. Intel's processors are very slow to multiply denormal numbers.

Fires on the weights, biases and means of convolutions, linear layers and BatchNorms.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs

SMALLEST_WEIGHT = 1e-15  # the product of two is still a normal float32


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Conv", "Gemm", "MatMul", "BatchNormalization") or node.graph is None:
        return False
    is_changed = False
    for index in (1, 2, 3):  # not a BatchNorm's variance, which divides
        array = graphs.constant(node, index)
        if array is not None and array[vanishing := np.abs(array) < SMALLEST_WEIGHT].any():
            name = graphs.name_of(graphs.operand(node, index))
            node.replace_input_with(index, graphs.new_constant(node.graph, name, np.where(vanishing, 0, array)))
            is_changed = True
    return is_changed
