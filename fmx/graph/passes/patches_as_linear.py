"""Write a transformer's first layer as a linear one on rows of pixels, which needs far less copying in INT8.

    Transpose(Reshape(Conv(x, stride = kernel)))  ->  Reshape(Gemm(patches of x))

Fires where the patches tile the picture exactly.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.appending import Appender
from fmx.graph.channels import is_dense
from fmx.graph.passes.pointwise_as_linear import as_linear


def rewrite(node: ir.Node) -> bool:
    if (tokens := tokens_of(node)) is None or node.graph is None:
        return False
    add, (weight, _) = Appender(node.graph, f"{node.name}/"), graphs.weights(node)
    (channels, colours, height, width), (down, across) = weight.shape, graphs.sizes(node.outputs[0])[1:]
    pixels = add("Reshape", graphs.operand(node), [0, colours, down, height, across, width])
    rows = add("Reshape", add("Transpose", pixels, perm=(0, 2, 4, 1, 3, 5)), [-1, weight[0].size])
    graphs.substitute(tokens, add("Reshape", as_linear(node, rows), [-1, down * across, channels]))
    return True


def tokens_of(node: ir.Node) -> ir.Value | None:
    """Return the tokens that this node makes, if it is a convolution that cuts a whole picture into patches."""
    if not (graphs.is_op(node, "Conv") and is_dense(node)):
        return None
    flattening = graphs.sole_consumer(node.outputs[0])
    turning = flattening and graphs.sole_consumer(flattening.outputs[0])
    if turning is None or not (graphs.is_op(flattening, "Reshape") and graphs.attribute(turning, "perm") == (0, 2, 1)):
        return None
    (kernel, strides, gaps, pads), (channels, *grid) = graphs.window(node), graphs.sizes(node.outputs[0])
    is_tiled = (kernel == strides).all() and gaps.max() == 1 and not pads.any()
    is_whole = np.array_equal(kernel * grid, graphs.sizes(graphs.operand(node))[1:])
    is_tokens = graphs.sizes(turning.outputs[0]) == (np.prod(grid), channels)
    return turning.outputs[0] if is_tiled and is_whole and is_tokens else None
