"""Replaying a graph in PyTorch, to learn how the logits respond to each value. No weight changes."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.probe import Probe

Step = Callable[..., Tensor]

_PLAIN: dict[str, Step] = {
    "Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div, "MatMul": torch.matmul,
    "Relu": torch.relu, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Erf": torch.erf, "Clip": torch.clamp,
    "HardSwish": functional.hardswish, "Identity": torch.clone,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
}  # fmt: skip


class Gradients:
    """Of the lead that a picture's likeliest class has over a rival, by what the dense layers read of each value."""

    @torch.inference_mode(False)
    def __init__(self, model: ir.Model, values: Collection[str], threads: int) -> None:
        self._graph, self._values = model.graph, values
        self._steps = {node: _step(node) for node in model.graph}
        self._constants = {
            value: torch.tensor(array)
            for node in model.graph
            for index, value in enumerate(node.inputs)
            if self._steps[node] and value is not None and (array := graphs.constant(node, index)) is not None
        }
        unknown = (value for node, step in self._steps.items() if not step for value in node.outputs)
        opaque = [value for value in unknown if isinstance(value.type, ir.TensorType)]
        self._opaque = Probe(model, opaque, threads=threads) if opaque else None
        self._generator = torch.Generator().manual_seed(0)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, batch: np.ndarray, rivals: np.ndarray | int = 1) -> dict[str, np.ndarray]:
        """`rivals` has a rank for each picture, where 1 is the runner-up. Ranks past the last class start over."""
        logits, reads = self._replay(batch)
        ranked = logits.flatten(1).sort(descending=True).values
        others = ranked[:, 1:] if ranked.shape[1] > 1 else torch.zeros_like(ranked)
        lead = (ranked[:, 0] - others[range(len(batch)), (rivals - 1) % others.shape[1]]).sum().requires_grad_()
        found = torch.autograd.grad(lead, list(reads.values()), materialize_grads=True)
        return {name: gradient.numpy() for name, gradient in zip(reads, found, strict=True)}

    def _replay(self, batch: np.ndarray) -> tuple[Tensor, dict[str, Tensor]]:
        opaque = self._opaque(batch) if self._opaque else {}
        known = self._constants | {self._graph.inputs[0]: torch.tensor(batch)}
        reads: dict[str, Tensor] = {}
        for node, step in self._steps.items():
            inputs: list[Any] = [None if value is None else known.get(value) for value in node.inputs]
            if is_dense(node) and (source := graphs.name_of(graphs.operand(node))) in self._values:
                if source not in reads:  # a copy, so that the paths through other readers do not count
                    reads[source] = inputs[0].clone().requires_grad_()
                inputs[0] = reads[source]
            if step:
                known[node.outputs[0]] = step(*inputs)
                continue
            traced = [each for each in inputs if each is not None and each.requires_grad]
            for value in node.outputs:
                if (name := graphs.name_of(value)) in opaque:
                    known[value] = _Opaque.apply(self._generator, torch.tensor(opaque[name]), *traced)
        return known[self._graph.outputs[0]], reads


class _Opaque(torch.autograd.Function):
    """An operator not known here is taken to pass on a relative error undiminished, from every direction alike."""

    @staticmethod
    def forward(context: Any, generator: torch.Generator, output: Tensor, *inputs: Tensor) -> Tensor:
        context.generator = generator
        context.scales = [(each.shape, _size(output) / (_size(each) * math.sqrt(each.numel()))) for each in inputs]
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        noise = partial(torch.randn, generator=context.generator)
        return None, None, *(noise(shape) * scale * gradient.norm() for shape, scale in context.scales)


def _size(values: Tensor) -> float:
    return float(values.float().square().mean().sqrt()) + 1e-12


def _step(node: ir.Node) -> Step | None:
    """Return what the node does to its inputs, or None if that is not known here."""
    get, sizes = partial(graphs.attribute, node), graphs.sizes(node.outputs[0])
    if not all(isinstance(value.type, ir.TensorType) for value in graphs.operands(node)):
        return None
    is_image = len(sizes) == 3 and all(sizes) and get("auto_pad", "NOTSET") == "NOTSET"
    match node.op_type if node.domain == "" and len(node.outputs) == 1 else None:
        case "Conv" | "MaxPool" | "AveragePool" if is_image and (node.op_type != "Conv" or graphs.has_weights(node)):
            return _windowed(node)
        case "Gemm" if graphs.has_weights(node):
            return functional.linear
        case "Concat":
            return lambda *parts: torch.cat(parts, get("axis"))
        case "Flatten" | "Reshape" if math.prod(sizes) == math.prod(graphs.sizes(graphs.operand(node))) > 1:
            return lambda x, *_: x.reshape(-1, *sizes)
        case "BatchNormalization":
            normalise = partial(functional.batch_norm, eps=get("epsilon", 1e-5))
            return lambda x, scale, shift, mean, variance: normalise(x, mean, variance, scale, shift)
        case "HardSigmoid":
            return lambda x: (get("alpha", 0.2) * x + get("beta", 0.5)).clamp(0, 1)
        case "LeakyRelu":
            return partial(functional.leaky_relu, negative_slope=get("alpha", 0.01))
        case "Elu":
            return partial(functional.elu, alpha=get("alpha", 1.0))
        case "Softmax":
            return partial(torch.softmax, dim=get("axis", -1))
        case op_type if node.outputs[0].dtype == ir.DataType.FLOAT:
            return _PLAIN.get(op_type or "")
    return None


def _windowed(node: ir.Node) -> Step:
    """Pad by hand: PyTorch pads both ends alike, and rounds sizes by rules of its own."""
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
