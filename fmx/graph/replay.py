"""ONNX nodes as PyTorch functions, which gradients can pass through. The operator table says which is which."""

import math
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from fmx.graph import graphs
from fmx.graph.operators import operator_of

Step = Callable[..., Any]  # gives a tensor, or a tuple of them


def step_for(node: ir.Node) -> Step | None:
    """Return what the node does to its inputs, or None if that is not known."""
    name = operator_of(node).replay
    takes_tensors = all(isinstance(value.type, ir.TensorType) for value in graphs.operands(node))
    if not name or not takes_tensors or len(node.outputs) != (2 if node.op_type == "TopK" else 1):
        return None
    if name in _BUILDERS:
        return _BUILDERS[name](node)
    is_exact = node.outputs[0].dtype == ir.DataType.FLOAT or node.op_type != "Div"  # ONNX's truncates integers
    return pkgutil.resolve_name(name) if is_exact else None


def by_output(node: ir.Node, result: Tensor | tuple[Tensor, ...]) -> dict[ir.Value, Tensor]:
    return dict(zip(node.outputs, result if isinstance(result, tuple) else [result], strict=True))


def _reshape(node: ir.Node) -> Step:
    return lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _slice(node: ir.Node) -> Step | None:
    bounds = [graphs.constant(node, index) for index in range(1, 5)]
    starts, ends, axes, steps = (None if each is None else each.tolist() for each in bounds)
    if starts is None or ends is None or axes is None or min(steps or [1]) < 1:
        return None

    def sliced(x: Tensor, *_: Tensor) -> Tensor:
        window = [slice(None)] * x.ndim
        for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(axes), strict=True):
            window[axis] = slice(start, end, step)
        return x[tuple(window)]

    return sliced


def _gather(node: ir.Node) -> Step:
    def gathered(x: Tensor, indices: Tensor) -> Tensor:
        before = (slice(None),) * (graphs.attribute(node, "axis", 0) % x.ndim)
        return x[(*before, indices)]

    return gathered


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes.tolist()):
        x = x.unsqueeze(axis)
    return x


def _shape(node: ir.Node) -> Step:
    start, end = graphs.attribute(node, "start", 0), graphs.attribute(node, "end")
    return lambda x: torch.tensor(x.shape[start:end], device=x.device)


def _resize(node: ir.Node) -> Step | None:
    size = graphs.sizes(node.outputs[0])[1:]
    is_usual = graphs.attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    if graphs.attribute(node, "mode") != "linear" or not is_usual or graphs.attribute(node, "antialias"):
        return None
    return (lambda x, *_: functional.interpolate(x, size, mode="bilinear")) if len(size) == 2 and all(size) else None


def _space_to_depth(node: ir.Node) -> Step:
    """PyTorch puts each channel's block together, where ONNX puts each place in the block together."""
    block = graphs.attribute(node, "blocksize")
    return lambda x: functional.pixel_unshuffle(x, block).unflatten(1, (-1, block**2)).transpose(1, 2).flatten(1, 2)


def _layer_norm(node: ir.Node) -> Step:
    normalise = partial(functional.layer_norm, eps=graphs.attribute(node, "epsilon", 1e-5))
    return lambda x, scale, shift=None: normalise(x, scale.shape, scale, shift)


def _reduce(node: ir.Node) -> Step | None:
    reduce = {"ReduceMean": torch.mean, "ReduceSum": torch.sum, "ReduceMax": torch.amax}[node.op_type]
    axes, keeps = graphs.constant(node, 1), bool(graphs.attribute(node, "keepdims", 1))
    return None if axes is None else lambda x, _: reduce(x.float(), axes.tolist(), keeps)  # type: ignore[operator]


def _top_k(node: ir.Node) -> Step:
    axis, largest = graphs.attribute(node, "axis", -1), bool(graphs.attribute(node, "largest", 1))
    return lambda x, count: x.topk(int(count), axis, largest)


def _chosen_rows(node: ir.Node) -> Step | None:
    """Which tokens merge is a choice. Its softmax is so steep that a gradient through it would be noise."""
    if graphs.attribute(node, "batch_dims") != 1 or "/merge/" not in graphs.name_of(node):
        return None
    return lambda x, rows: x.detach().take_along_dim(rows, dim=1)


def _pad(node: ir.Node) -> Step | None:
    pads = graphs.constant(node, 1)
    if pads is None or len(graphs.operands(node)) > 2 or graphs.attribute(node, "mode", "constant") != "constant":
        return None
    return lambda x, *_: functional.pad(x, pads.reshape(2, -1).T[::-1].ravel().tolist())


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
        if (pads[:2] == pads[2:]).all():  # the usual case, which needs no copy
            return lambda x, weight, bias=None: functional.conv2d(
                x, weight, bias, stride, pads[:2].tolist(), gap, groups
            )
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
    "flatten": lambda node: (lambda x: x.flatten(1)) if graphs.attribute(node, "axis", 1) == 1 else None,
    "slice": _slice,
    "gather": _gather,
    "shape": _shape,
    "range": lambda _: lambda start, end, step: torch.arange(start, end, step, device=start.device),
    "expand": lambda _: lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "squeeze": lambda _: lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "unsqueeze": lambda _: _unsqueeze,
    "transpose": lambda node: (lambda x: x.permute(order)) if (order := graphs.attribute(node, "perm")) else None,
    "resize": _resize,
    "space_to_depth": _space_to_depth,
    "layer_norm": _layer_norm,
    "reduce": _reduce,
    "top_k": _top_k,
    "chosen_rows": _chosen_rows,
    "pad": _pad,
    "min": lambda node: torch.minimum if len(node.inputs) == 2 else None,
    "normalize": lambda node: partial(
        functional.normalize, p=graphs.attribute(node, "p", 2), dim=graphs.attribute(node, "axis", -1)
    ),
}
