"""A pretrained network while it learns other classes."""

import torch
from torch import Tensor, nn

from fmx.graph.passes.vanishing_weights import SMALLEST_WEIGHT
from fmx.models.heads import last_layer
from fmx.training.learner import Learner

# Tried on flowers, with MobileNetV3-Large and ViT-Tiny. The body's rate is relative to the size of each layer's
# weights, which differs tenfold between networks, and falls towards the first layers.
_BODY_RATE, _FIRST_LAYER_SHARE, _SMALLEST_SIZE = 0.006, 0.1, 0.03
_CLASSIFIER_RATE = 0.003
_FROZEN_SHARE = 0.2  # of the layers: edges and textures need no change, and cost the most to train


class FineTuner(Learner):
    def __init__(self, network: nn.Module, device: torch.device) -> None:
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for weight in network.parameters():  # denormal ones make a DenseNet's steps five times as slow
            weight.data[weight.abs() < SMALLEST_WEIGHT] = 0
        classifier = last_layer(network)[1]
        nn.init.zeros_(classifier.weight)  # random weights would send the body random gradients
        layers = [each for each in network.modules() if each is not classifier and list(each.parameters(False))]
        self._frozen = layers[: int(_FROZEN_SHARE * len(layers))]
        for weight in (weight for layer in self._frozen for weight in layer.parameters(False)):
            weight.requires_grad_(False)
        groups = [{"params": list(classifier.parameters()), "lr": _CLASSIFIER_RATE}]
        for depth, layer in list(enumerate(layers))[len(self._frozen) :]:
            weights = list(layer.parameters(False))
            size = max(_SMALLEST_SIZE, weights[0].detach().square().mean().sqrt().item())
            groups.append(
                {"params": weights, "lr": _BODY_RATE * size * _FIRST_LAYER_SHARE ** (1 - depth / len(layers))}
            )
        super().__init__(network, [torch.optim.AdamW(groups, weight_decay=0.02, fused=True)], device)

    def weights(self) -> dict[str, Tensor]:
        return self._network.state_dict()

    def _start_learning(self) -> None:
        super()._start_learning()
        for layer in self._frozen:
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
