"""Writing the wide 1x1 convolutions of small maps as linear layers, whose INT8 kernel gives floats to what follows.

    Conv(x)  ->  Transpose(Reshape(Gemm(a row for each position of x)))

They hold most of a MobileNet's or an EfficientNet's weights, and their values are few, so cheap to lay out anew.
"""

import math

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.appending import Appender
from fmx.graph.branches import gate_index
from fmx.graph.channels import is_dense
from fmx.graph.layer_table import rows_per_picture
from fmx.graph.passes.pointwise_as_linear import as_linear, is_pointwise

_FEWEST_WEIGHTS = 40_000  # fewer are read in less time than rounding the input takes


def is_wide_and_small(node: ir.Node, most_positions: int) -> bool:
    is_wide = is_dense(node) and graphs.weights(node)[0].size >= _FEWEST_WEIGHTS
    return is_wide and 0 < _positions(graphs.operand(node)) <= most_positions


def with_linear_layers(model: ir.Model, most_positions: int) -> ir.Model:
    """Return a copy that gives the same outputs."""
    model = model.clone()
    for node in [each for each in model.graph if is_pointwise(each) and is_wide_and_small(each, most_positions)]:
        add, source = Appender(model.graph, f"{node.name}/"), graphs.operand(node)
        channels, height, width = graphs.sizes(node.outputs[0])
        if height == width == 1:
            # With 0 the batch keeps its name, without which ONNX Runtime fuses no later sum into its convolution.
            result = add("Reshape", as_linear(node, add("Flatten", source)), [0, channels, 1, 1])
        elif graphs.is_op(graphs.sole_consumer(node.outputs[0]), "Relu", "Clip", "HardSwish"):
            continue  # a convolution applies those at almost no cost
        else:
            rows = add("Reshape", _channels_last(add, source), [-1, graphs.channel_count(source)])
            maps = add("Reshape", as_linear(node, rows), [-1, height, width, channels])
            result = add("Transpose", maps, perm=graphs.TO_NCHW)
        graphs.substitute(node.outputs[0], result)
    return graphs.tidy(model)


def _positions(value: ir.Value) -> int:
    return rows_per_picture(value) * math.prod(graphs.sizes(value)[1:])


def _channels_last(add: Appender, value: ir.Value) -> ir.Value:
    """A gate is applied afterwards: it is far quicker along the channels than over a small map's few positions."""
    channels, product = graphs.channel_count(value), value.producer()
    if product is None or (index := gate_index(product)) is None:
        return add("Transpose", value, perm=graphs.TO_NHWC)
    gate, maps = graphs.operand(product, index), graphs.operand(product, 1 - index)
    by_position = add("Reshape", add("Transpose", maps, perm=graphs.TO_NHWC), [0, _positions(value), channels])
    return add("Mul", by_position, add("Reshape", gate, [0, 1, channels]))
