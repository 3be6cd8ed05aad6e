"""Give the first convolution input channels in a multiple of 4, which the fast INT8 kernels need.

    Conv(x, W, stride 2)  ->  Conv(SpaceToDepth(x, 2), W regrouped, stride 1)

Each 2x2 block of pixels becomes four times the channels, and the kernel, padded with zeros to whole blocks, is
regrouped to match: 7x7 on 1 channel becomes 4x4 on 4. Fires on even strides and sizes.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.patches_as_linear import tokens_of
from fmx.graph.passes.runner import Decline


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Conv") or not graphs.has_weights(node) or graphs.attribute(node, "group", 1) != 1:
        return False
    source, (weight, bias) = graphs.operand(node), graphs.weights(node)
    if weight.shape[1] not in (1, 3) or tokens_of(node):  # `patches_as_linear` does better for those
        return False
    size, out_size = np.array(graphs.sizes(source)[1:]), np.array(graphs.sizes(node.outputs[0])[1:])
    _, strides, gaps, pads = graphs.window(node)
    if len(size) != 2 or not size.all() or (size % 2).any() or (strides % 2).any():
        raise Decline("the stride or the input size is odd")
    if gaps.max() > 1:
        raise Decline("the convolution is dilated")

    lead = pads[:2] % 2  # zero taps that align the kernel with the blocks
    blocks = (lead + weight.shape[2:] + 1) // 2
    trail = 2 * blocks - lead - weight.shape[2:]
    aligned = np.pad(weight, ((0, 0), (0, 0), *zip(lead, trail, strict=True)))
    split = aligned.reshape(*weight.shape[:2], blocks[0], 2, blocks[1], 2)
    regrouped = split.transpose(0, 3, 5, 1, 2, 4).reshape(len(weight), -1, *blocks)
    begin = (pads[:2] + lead) // 2
    end = np.maximum(0, graphs.overhang(size // 2, out_size, blocks, strides // 2, gaps, begin))

    node.replace_input_with(0, graphs.insert(node, "SpaceToDepth", [source], f"{node.name}/SpaceToDepth", blocksize=2))
    graphs.set_weights(node, regrouped, bias)
    graphs.set_integers(node, kernel_shape=blocks, strides=strides // 2, pads=[*begin, *end])
    return True
