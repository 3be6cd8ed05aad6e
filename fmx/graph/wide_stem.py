"""A quicker form of the INT8 first layer that `fast_stem` leaves. It gives the very same bytes.

    Conv(SpaceToDepth(x))  ->  Conv(x in runs of a few pixels), with several neighbours' outputs at once

Runs of bytes are far cheaper to gather than 2x2 blocks of floats, and the kernel pays for each position that it visits.
The longer a run, the more zeros are multiplied, so the best length depends on the processor.
"""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.appending import Appender
from fmx.graph.passes.runner import Decline

RUN_LENGTHS = (4, 8)  # pixels; the fast kernels need channels in a multiple of 4

_PATTERN = ("SpaceToDepth", "QuantizeLinear", "DequantizeLinear", "Conv", "QuantizeLinear")


def stem_nodes(model: ir.Model) -> list[ir.Node]:
    """Return those from the regrouping of pixels to the rounding of the first layer's output."""
    nodes, node = [], next((node for node in model.graph if graphs.is_op(node, _PATTERN[0])), None)
    for op_type in _PATTERN:
        if node is None or not graphs.is_op(node, op_type):
            raise Decline("its first layer is not in INT8, on blocks of pixels")
        nodes.append(node)
        node = graphs.sole_consumer(node.outputs[0])
    return nodes


def widened(model: ir.Model, run: int) -> ir.Model:
    """Return a copy whose first layer reads `run` pixels of a row as one position."""
    model = model.clone()
    regroup, rounding, reading, layer, result = stem_nodes(model)
    pixels, add = graphs.operand(regroup), Appender(model.graph, f"{layer.name}/")
    (colours, height, width), (channels, rows, columns) = graphs.sizes(pixels), graphs.sizes(result.outputs[0])
    _, strides, gaps, _ = graphs.window(layer)
    is_plain = graphs.attribute(regroup, "blocksize") == 2 and graphs.attribute(layer, "group", 1) == gaps.max() == 1
    if not is_plain or width % run or run % (2 * strides[1]) or 2 * strides[1] * columns != width:
        raise Decline("its first layer's window does not repeat with each run")
    _widen(layer, run, add)

    # ONNX Runtime works in NHWC, so it cancels the changes of layout.
    rounding.replace_input_with(0, pixels)
    runs = add("Reshape", rounding.outputs[0], [0, colours, height * width // run, run])
    runs = add("Reshape", add("Transpose", runs, perm=(0, 2, 1, 3)), [0, height, width // run, colours * run])
    reading.replace_input_with(0, add("Transpose", runs, perm=graphs.TO_NCHW))

    readers = list(result.outputs[0].uses())
    apart = add("Reshape", add("Transpose", result.outputs[0], perm=graphs.TO_NHWC), [0, rows, columns, channels])
    apart = add("Transpose", apart, perm=graphs.TO_NCHW)
    for use in readers:
        use.node.replace_input_with(use.idx, apart)
    layer.outputs[0].name = f"{layer.name}:wide"  # verification compares the values that keep their names
    for node in (rounding, reading, layer, result):
        node.outputs[0].shape = None
    return graphs.tidy(model)


def _widen(layer: ir.Node, run: int, add: Appender) -> None:
    _, strides, _, pads = graphs.window(layer)
    (step_y, step_x), (top, left, bottom, _) = 2 * strides, 2 * pads
    (by_block, *grid), bias = map(_stored, graphs.operands(layer)[1:])
    kernel = _by_pixel(by_block)
    # A row of zeros only lined the kernel up with the blocks.
    if top and not kernel[:, :, 0].any():
        kernel, top = kernel[:, :, 1:], top - 1
    if bottom and not kernel[:, :, -1].any():
        kernel, bottom = kernel[:, :, :-1], bottom - 1
    wide, before = _by_run(kernel, run, step_x, lead=-left % run), math.ceil(left / run)
    graphs.set_integers(
        layer, kernel_shape=wide.shape[2:], strides=(step_y, 1), pads=(top, before, bottom, wide.shape[3] - 1 - before)
    )
    repeated = partial(np.tile, reps=run // step_x)
    layer.replace_input_with(1, add("DequantizeLinear", wide, *map(repeated, grid), axis=0))
    layer.replace_input_with(2, add("DequantizeLinear", *map(repeated, bias), axis=0))


def _stored(value: ir.Value) -> list[np.ndarray]:
    """Return the integers, scales and zero points of a weight or a bias."""
    node = value.producer()
    assert node is not None
    return [array for index in range(len(node.inputs)) if (array := graphs.constant(node, index)) is not None]


def _by_pixel(by_block: np.ndarray) -> np.ndarray:
    """Undo the regrouping of a kernel."""
    outputs, _, height, width = by_block.shape
    split = by_block.reshape(outputs, 2, 2, -1, height, width)
    return split.transpose(0, 3, 4, 1, 5, 2).reshape(outputs, -1, 2 * height, 2 * width)


def _by_run(kernel: np.ndarray, run: int, step: int, lead: int) -> np.ndarray:
    """Return a copy of the kernel for each step in a run. The first starts `lead` pixels into one."""
    outputs, colours, height, width = kernel.shape
    starts = range(lead, lead + run, step)
    runs = math.ceil((starts[-1] + width) / run)
    copies = np.zeros((len(starts), outputs, colours, height, runs * run), kernel.dtype)
    for copy, start in zip(copies, starts, strict=True):
        copy[..., start : start + width] = kernel
    split = copies.reshape(-1, colours, height, runs, run)
    return split.transpose(0, 1, 4, 2, 3).reshape(-1, colours * run, height, runs)
