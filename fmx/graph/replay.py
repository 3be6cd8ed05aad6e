"""ONNX nodes as PyTorch functions, which gradients can pass through. The operator table says which is which."""

import math
import pkgutil
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from fmx.graph import graphs
from fmx.graph.operators import operator_of

Step = Callable[..., Tensor]


def step_for(node: ir.Node) -> Step | None:
    """Return what the node does to its inputs, or None if that is not known."""
    name = operator_of(node).replay
    takes_tensors = all(isinstance(value.type, ir.TensorType) for value in graphs.operands(node))
    if not name or not takes_tensors or len(node.outputs) != 1:
        return None
    if name in _BUILDERS:
        return _BUILDERS[name](node)
    return pkgutil.resolve_name(name) if node.outputs[0].dtype == ir.DataType.FLOAT else None


def _reshape(node: ir.Node) -> Step | None:
    sizes = graphs.sizes(node.outputs[0])
    keeps_batch = math.prod(sizes) == math.prod(graphs.sizes(graphs.operand(node))) > 1
    return (lambda x, *_: x.reshape(-1, *sizes)) if keeps_batch else None


def _batch_norm(node: ir.Node) -> Step:
    normalise = partial(functional.batch_norm, eps=graphs.attribute(node, "epsilon", 1e-5))
    return lambda x, scale, shift, mean, variance: normalise(x, mean, variance, scale, shift)


def _hard_sigmoid(node: ir.Node) -> Step:
    slope, offset = graphs.attribute(node, "alpha", 0.2), graphs.attribute(node, "beta", 0.5)
    return lambda x: (slope * x + offset).clamp(0, 1)


def _global_pool(node: ir.Node) -> Step:
    reduce = torch.mean if node.op_type == "GlobalAveragePool" else torch.amax
    return lambda x: reduce(x, tuple(range(2, x.ndim)), keepdim=True)


def _windowed(node: ir.Node) -> Step | None:
    """Pad by hand: PyTorch pads both ends alike, and rounds sizes by rules of its own."""
    sizes = graphs.sizes(node.outputs[0])
    is_image = len(sizes) == 3 and all(sizes) and graphs.attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    if not is_image or (node.op_type == "Conv" and not graphs.has_weights(node)):
        return None
    kernel, strides, gaps, pads = graphs.window(node)
    in_size, out_size = (np.array(graphs.sizes(value)[1:]) for value in (graphs.operand(node), node.outputs[0]))
    end = graphs.overhang(in_size, out_size, kernel, strides, gaps, pads[:2])
    margins = [int(each) for each in (pads[1], end[1], pads[0], end[0])]
    size, stride, gap = kernel.tolist(), strides.tolist(), gaps.tolist()

    def padded(x: Tensor, fill: float = 0.0) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return functional.pad(x, margins, value=fill) if any(margins) else x

    def average(x: Tensor) -> Tensor:
        return functional.avg_pool2d(padded(x), size, stride)

    if node.op_type == "Conv":
        groups = graphs.attribute(node, "group", 1)
        return lambda x, weight, bias=None: functional.conv2d(padded(x), weight, bias, stride, 0, gap, groups)
    if node.op_type == "MaxPool":
        return lambda x: functional.max_pool2d(padded(x, -math.inf), size, stride, 0, gap)
    if graphs.attribute(node, "count_include_pad"):
        return average
    return lambda x: average(x) / average(torch.ones_like(x[:1, :1]))


_BUILDERS: dict[str, Callable[[ir.Node], Step | None]] = {
    "windowed": _windowed,
    "gemm": lambda node: functional.linear if graphs.has_weights(node) else None,
    "batch_norm": _batch_norm,
    "leaky_relu": lambda node: partial(functional.leaky_relu, negative_slope=graphs.attribute(node, "alpha", 0.01)),
    "elu": lambda node: partial(functional.elu, alpha=graphs.attribute(node, "alpha", 1.0)),
    "hard_sigmoid": _hard_sigmoid,
    "softmax": lambda node: partial(torch.softmax, dim=graphs.attribute(node, "axis", -1)),
    "global_pool": _global_pool,
    "concat": lambda node: lambda *parts: torch.cat(parts, graphs.attribute(node, "axis")),
    "reshape": _reshape,
}
