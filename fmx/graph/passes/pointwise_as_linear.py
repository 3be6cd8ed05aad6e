"""Run a perceptron of 1x1 convolutions on channels-last rows, whose INT8 kernels can give floats to the activation.

    Transpose -> Conv -> activation -> Conv  =>  Reshape -> Gemm -> activation -> Gemm -> Reshape -> Transpose

Fires on timm's smaller ConvNeXts, and gives them the form of the larger ones.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.passes.flat_activations import reader_after_activation


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Transpose") or graphs.attribute(node, "perm") != graphs.TO_NCHW:
        return False
    widening = graphs.sole_consumer(node.outputs[0])
    if widening is None or not is_pointwise(widening):
        return False
    narrowing, inside = reader_after_activation(widening.outputs[0])
    if narrowing is None or not is_pointwise(narrowing):
        return False
    height, width, channels = graphs.sizes(graphs.operand(node))
    rows = _reshaped(widening, graphs.operand(node), [-1, channels])
    widening.outputs[0].replace_all_uses_with(as_linear(widening, rows))
    for value in inside:
        value.shape = None
    rows = as_linear(narrowing, graphs.operand(narrowing))
    maps = _reshaped(narrowing, rows, [-1, height, width, graphs.channel_count(narrowing.outputs[0])])
    restored = graphs.insert(narrowing, "Transpose", [maps], f"{narrowing.name}/Transpose", perm=graphs.TO_NCHW)
    graphs.substitute(narrowing.outputs[0], restored)
    return True


def is_pointwise(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Conv") or not is_dense(node) or not all(graphs.sizes(node.outputs[0])):
        return False
    kernel, strides, _, pads = graphs.window(node)
    return kernel.max() == strides.max() == 1 and not pads.any()


def _reshaped(before: ir.Node, value: ir.Value, shape: list[int]) -> ir.Value:
    assert before.graph is not None
    sizes = graphs.new_constant(before.graph, f"{before.name}.shape", np.array(shape))
    return graphs.insert(before, "Reshape", [value, sizes], f"{before.name}/Reshape")


def as_linear(convolution: ir.Node, rows: ir.Value) -> ir.Value:
    output = graphs.insert(convolution, "Gemm", [rows], graphs.name_of(convolution), transB=1)
    layer, (weight, bias) = output.producer(), graphs.weights(convolution)
    assert layer is not None
    graphs.set_weights(layer, weight.reshape(len(weight), -1), bias)
    return output
