"""Learning how the logits respond to each value. No weight changes."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.probe import Probe
from fmx.graph.replay import by_output, step_for


class Gradients:
    """Of the lead that a picture's likeliest class has over a rival, by what the dense layers read of each value.

    A value that no dense layer reads counts whole. With several labels, each logit is itself a lead.
    """

    @torch.inference_mode(False)
    def __init__(self, model: ir.Model, values: Collection[str], threads: int, is_multi_label: bool = False) -> None:
        self._graph, self._values, self._is_multi_label = model.graph, values, is_multi_label
        self._steps = {node: step_for(node) for node in model.graph}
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
        leads = self._leads(logits.flatten(1))
        lead = leads[range(len(batch)), (rivals - 1) % leads.shape[1]].sum().requires_grad_()
        found = torch.autograd.grad(lead, list(reads.values()), materialize_grads=True)
        return {name: gradient.numpy() for name, gradient in zip(reads, found, strict=True)}

    def _leads(self, logits: Tensor) -> Tensor:
        """Return each picture's, the closest first."""
        if self._is_multi_label or logits.shape[1] == 1:
            return logits.gather(1, logits.abs().argsort())
        ranked = logits.sort(descending=True).values
        return ranked[:, :1] - ranked[:, 1:]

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
                known |= by_output(node, step(*inputs))
                output = node.outputs[0]
                if output.name in self._values and not any(map(is_dense, output.consumers())):
                    reads[graphs.name_of(output)] = known[output].requires_grad_()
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
