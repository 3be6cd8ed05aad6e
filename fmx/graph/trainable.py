"""A graph as a PyTorch module, whose convolutions and linear layers can be trained and written back."""

import onnx_ir as ir
import torch
from torch import Tensor, nn

from fmx.core.errors import FmxError
from fmx.graph import graphs
from fmx.graph.features import with_feature_map
from fmx.graph.replay import by_output, step_for

_BIAS_SCALE = 0.1


def check_trainable(model: ir.Model) -> None:
    if unknown := [node for node in model.graph if step_for(node) is None]:
        raise FmxError(
            f"fmx does not know the gradient of {unknown[0].op_type}, at layer {unknown[0].name}, so it cannot train "
            "this graph; leave out --minutes"
        )


class _Weights(nn.Module):
    """Folding a BatchNorm in leaves channels of any scale. These parameters are relative, so one rate suits all."""

    scale: Tensor

    def __init__(self, node: ir.Node) -> None:
        super().__init__()
        weight, bias = map(torch.tensor, graphs.weights(node))
        scale = weight.square().mean(tuple(range(1, weight.ndim)), keepdim=True).sqrt() + 1e-12
        self.register_buffer("scale", scale)
        self.weight, self.bias = nn.Parameter(weight / scale), nn.Parameter(bias / _BIAS_SCALE)

    def forward(self) -> list[Tensor]:
        return [self.weight * self.scale, self.bias * _BIAS_SCALE]


class TrainableGraph(nn.Module):
    def __init__(self, model: ir.Model, features: bool = False) -> None:
        """With `features`, its feature map follows the logits in what it returns."""
        super().__init__()
        check_trainable(model)
        self._untrained, self._model = model, with_feature_map(model) if features else model.clone()
        self._steps = {node: step for node in self._model.graph if (step := step_for(node))}
        self._weights = {node: _Weights(node) for node in self._steps if graphs.has_weights(node)}
        self.layers = nn.ModuleList(self._weights.values())
        self._constants = {
            value: torch.tensor(array)
            for node in self._steps.keys() - self._weights.keys()
            for index, value in enumerate(node.inputs)
            if value is not None and (array := graphs.constant(node, index)) is not None
        }

    def forward(self, x: Tensor) -> Tensor:
        graph = self._model.graph
        known = {value: each.to(x.device) for value, each in self._constants.items()} | {graph.inputs[0]: x}
        for node, step in self._steps.items():
            inputs = [known.get(value) if value else None for value in node.inputs]
            inputs = [inputs[0], *self._weights[node]()] if node in self._weights else inputs
            known |= by_output(node, step(*inputs))
        return known[graph.outputs[0]]

    @torch.no_grad()
    def trained(self) -> ir.Model:
        model = self._untrained.clone()
        for node, weights in self._weights.items():
            graphs.set_weights(model.graph.node(graphs.name_of(node)), *(each.cpu().numpy() for each in weights()))
        return graphs.tidy(model)
