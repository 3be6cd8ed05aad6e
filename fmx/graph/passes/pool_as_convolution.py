"""Make a small average pool a depthwise convolution, whose INT8 kernel is several times faster on the CPU.

    AveragePool(x, kernel k)  ->  Conv(x, every weight 1 / |k|, one group per channel)

Fires where every window is divided by the same count.
"""

import math

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline

_MAX_TAPS = 25


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "AveragePool"):
        return False
    channels, kernel = graphs.channel_count(graphs.operand(node)), graphs.attribute(node, "kernel_shape")
    if not channels or len(kernel) != 2 or math.prod(kernel) > _MAX_TAPS:
        return False
    skips_padding = any(graphs.attribute(node, "pads", ())) and not graphs.attribute(node, "count_include_pad")
    if skips_padding or graphs.attribute(node, "ceil_mode") or graphs.attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Decline("windows at the border are divided by fewer taps")
    node.op_type = "Conv"
    for name in ("ceil_mode", "count_include_pad"):
        node.attributes.pop(name, None)
    node.attributes["group"] = ir.AttrInt64("group", channels)
    graphs.set_weights(node, np.full((channels, 1, *kernel), 1 / math.prod(kernel)), np.zeros(channels))
    return True
