"""Compute only the positions that a MaxPool reads, where it skips every other one.

    MaxPool(Relu(Conv(x)), 2x2, dilation 2, stride 2)  ->  MaxPool(Relu(Conv(x, stride 2)), 2x2)

The stride moves back through activations and Concats into the convolutions. Where it can go no further, a Slice
takes the positions. Fires on each axis whose dilation and stride are both 2, which is how pruning leaves a pool.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_plain_max_pool(node):
        return False
    kernel, strides, gaps, pads = graphs.window(node)
    step = np.where((strides == 2) & (gaps == 2), 2, 1)
    if (step == 1).all():
        return False
    size, out_size = np.array(graphs.sizes(graphs.operand(node))[1:]), np.array(graphs.sizes(node.outputs[0])[1:])
    if len(size) != 2 or not size.all():
        raise Decline("the input's size is unknown")

    first = pads[:2] % step
    _narrow(node, 0, first, step)
    size, strides, gaps, begin = -((first - size) // step), strides // step, gaps // step, (pads[:2] + first) // step
    end = np.maximum(0, graphs.overhang(size, out_size, kernel, strides, gaps, begin))
    graphs.set_integers(node, strides=strides, dilations=gaps, pads=[*begin, *end])
    node.attributes.pop("ceil_mode", None)
    return True


def _narrow(reader: ir.Node, index: int, first: np.ndarray, step: np.ndarray) -> None:
    """Leave in one of the reader's inputs only the positions first, first + step, and so on."""
    value = graphs.operand(reader, index)
    node = value.producer() if graphs.sole_consumer(value) else None
    if node and graphs.same_activation([node]):
        _narrow(node, 0, first, step)
    elif node and graphs.is_op(node, "Concat") and graphs.on_channels(node):
        for branch in range(len(node.inputs)):
            _narrow(node, branch, first, step)
    elif node and (graphs.has_weights(node) or graphs.is_plain_max_pool(node)) and not _rounds_up(node):
        _stride(node, first, step)
    else:
        assert reader.graph is not None
        name = f"{reader.name}/Slice{index or ''}"
        bounds = {"starts": first, "ends": graphs.sizes(value)[1:], "axes": (2, 3), "steps": step}
        inputs = [
            graphs.new_constant(reader.graph, f"{name}.{key}", np.array(each, np.int64)) for key, each in bounds.items()
        ]
        reader.replace_input_with(index, graphs.insert(reader, "Slice", [value, *inputs], name))
        return
    value.shape = None


def _stride(node: ir.Node, first: np.ndarray, step: np.ndarray) -> None:
    kernel, strides, _, pads = graphs.window(node)
    begin = pads[:2] - first * strides
    if (begin < 0).any():  # less than no padding is a crop
        if (kernel == 1).all() and not pads.any():
            _narrow(node, 0, first * strides, step * strides)
            graphs.set_integers(node, strides=(1, 1))
            return
        _narrow(node, 0, np.maximum(-begin, 0), np.ones(2, int))
    graphs.set_integers(node, strides=strides * step, pads=[*np.maximum(begin, 0), *pads[2:]])


def _rounds_up(node: ir.Node) -> bool:
    return bool(graphs.attribute(node, "ceil_mode"))
