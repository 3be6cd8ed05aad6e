"""Shrink a picture with two matrix products, which ONNX Runtime runs faster than its Resize.

    Resize(x, linear)  ->  MatMul(rows, MatMul(x, columns)), a block at a time

From 224 to 160, each 7 pixels give 5 and no other is read, so one small matrix serves every block. Fires on the
Resize of `shrinking`, if its sizes have such a block.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.appending import Appender
from fmx.graph.shrinking import RESIZE_NAME

_MOST_ROWS, _MOST_COLUMNS = 8, 48  # in a block; its columns must fill the kernel's vectors


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Resize") or node.name != RESIZE_NAME or node.graph is None:
        return False
    value, size = graphs.operand(node), graphs.sizes(node.outputs[0])
    channels, height, width = graphs.sizes(value)
    rows, columns = _weights(height, size[1], _MOST_ROWS), _weights(width, size[2], _MOST_COLUMNS)
    if rows is None or columns is None:
        return False

    add = Appender(node.graph, f"{RESIZE_NAME}/")  # `run_pass` restores the order

    def in_blocks(source: ir.Value, count: int, *block: int) -> ir.Value:
        return add("Reshape", source, [0, count // np.prod(block), *block])

    value = add("MatMul", in_blocks(value, channels * height * width, columns.shape[1]), columns.T)
    value = add("MatMul", rows, in_blocks(value, channels * height * size[2], rows.shape[1], size[2]))
    graphs.substitute(node.outputs[0], add("Reshape", value, [0, *size]))
    return True


def _weights(before: int, after: int, longest: int) -> np.ndarray | None:
    """Return how much of each pixel of a block goes to each new one, for the longest block that repeats."""
    blocks = [length for length in range(1, longest + 1) if before % length == 0 == length * after % before]
    if not blocks:
        return None
    centres = (np.arange(blocks[-1] * after // before) + 0.5) * before / after - 0.5
    return np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(blocks[-1]))).astype(np.float32)
