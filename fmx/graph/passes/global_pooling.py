"""Make a mean over height and width a GlobalAveragePool, which has INT8 and blocked-layout kernels.

    ReduceMean(x, axes=[2, 3])  ->  GlobalAveragePool(x), then Flatten if the axes were dropped

Also fires on an unpadded AveragePool whose window is the whole picture. A large picture is averaged row by row
first: ONNX Runtime keeps one running sum, whose rounding errors add up past the parity tolerance on a flat background.
"""

import onnx_ir as ir

from fmx.graph import graphs

_LONGEST_SUM = 1024


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "ReduceMean", "AveragePool") or len(graphs.sizes(graphs.operand(node))) != 3:
        return False
    source, name = graphs.operand(node), graphs.name_of(node)
    if node.op_type == "AveragePool":
        padded = any(graphs.attribute(node, "pads", ())) or graphs.attribute(node, "auto_pad", "NOTSET") != "NOTSET"
        if padded or graphs.attribute(node, "kernel_shape") != graphs.sizes(source)[1:]:
            return False
    else:
        axes = graphs.attribute(node, "axes") or graphs.constant(node, 1)
        if axes is None or sorted(axis % 4 for axis in axes) != [2, 3]:
            return False
    _, height, width = graphs.sizes(source)
    if height * width > _LONGEST_SUM and min(height, width) > 1:
        source = graphs.insert(node, "AveragePool", [source], f"{name}/Rows", kernel_shape=[1, width])
    pooled = graphs.insert(node, "GlobalAveragePool", [source], name)
    if not graphs.attribute(node, "keepdims", 1):
        pooled = graphs.insert(node, "Flatten", [pooled], f"{name}/Flatten")
    graphs.substitute(node.outputs[0], pooled)
    return True
