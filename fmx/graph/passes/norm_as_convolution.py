"""Make a BatchNorm a depthwise convolution, which has an INT8 kernel and takes in the Relu after it.

    BatchNormalization(x)  ->  Conv(x, 1x1, one group per channel)

Fires on those that follow no convolution to fold into, as in a DenseNet or a pre-activation ResNet.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import has_channel_parameters


def rewrite(node: ir.Node) -> bool:
    is_norm = graphs.is_op(node, "BatchNormalization") and has_channel_parameters(node)
    if not is_norm or len(graphs.sizes(graphs.operand(node))) != 3:
        return False
    scale, bias, mean, variance = (np.asarray(graphs.constant(node, index), np.float64) for index in range(1, 5))
    gain = scale / np.sqrt(variance + graphs.attribute(node, "epsilon", 1e-5))
    node.op_type = "Conv"
    node.attributes.clear()
    node.attributes["group"] = ir.AttrInt64("group", len(gain))
    graphs.set_integers(node, kernel_shape=(1, 1))
    graphs.set_weights(node, gain.reshape(-1, 1, 1, 1), bias - mean * gain)
    return True
