"""A network while it trains: with BatchNorm, its optimizers, and a width that can grow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fmx.training.batch_norm import add_batch_norm, fold_batch_norm
from fmx.training.growth import embed
from fmx.training.muon import ConvMuon

# Tuned on Fashion-MNIST, with the GoogLeNet at half width.
_CONVOLUTION_RATE = 0.03
_OTHER_RATE = 0.004
_LABEL_SMOOTHING = 0.1
_TEMPERATURE = 2.0

Build = Callable[[float], nn.Module]  # makes an untrained network, with that share of the final width


class Learner:
    def __init__(self, build: Build, width: float, seed: int, device: torch.device) -> None:
        self._build, self._seed, self._device = build, seed, device
        self._adopt(self._untrained(width), width)
        is_cuda = device.type == "cuda"
        has_bfloat16 = torch.cuda.is_bf16_supported() if is_cuda else torch.cpu.get_capabilities().get("avx512_bf16")
        self._autocast = torch.autocast(device.type, torch.bfloat16, enabled=bool(has_bfloat16))

    def grow_to(self, width: float) -> None:
        if width != self._width:
            self._adopt(self._widened(width), width)

    def learn(self, images: np.ndarray, labels: np.ndarray | None, taught: np.ndarray | None, rate: float) -> float:
        """Take one step towards the labels and a teacher's logits, at a share of the full rate. Return the loss."""
        self._network.train()
        logits, terms = self._forward(images), []
        if labels is not None:
            targets = torch.from_numpy(labels).to(self._device)
            terms.append(cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING))
        if taught is not None:
            soft_targets = (torch.from_numpy(taught).to(self._device) / _TEMPERATURE).softmax(1)
            terms.append(_TEMPERATURE * cross_entropy(logits / _TEMPERATURE, soft_targets))
        loss = torch.stack(terms).mean()
        self._network.zero_grad()
        loss.backward()
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate
            optimizer.step()
        return loss.item()

    @torch.no_grad()
    def answers(self, images: np.ndarray) -> np.ndarray:
        self._network.eval()
        return self._forward(images).argmax(1).cpu().numpy()

    def weights(self) -> dict[str, Tensor]:
        """Return the weights so far, in the layout and at the width of the finished network."""
        return fold_batch_norm(self._network if self._width == 1 else self._widened(1)).state_dict()

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"width": self._width, "network": self._network.state_dict(), "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        self.grow_to(state["width"])
        self._network.load_state_dict(state["network"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _forward(self, images: np.ndarray) -> Tensor:
        with self._autocast:
            return self._network(torch.from_numpy(images).to(self._device, memory_format=torch.channels_last)).float()

    def _untrained(self, width: float) -> nn.Module:
        torch.default_generator.manual_seed(self._seed)
        network = self._build(width)
        add_batch_norm(network)
        return network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _widened(self, width: float) -> nn.Module:
        wide = self._untrained(width)
        embed(self._network, wide)
        return wide

    def _adopt(self, network: nn.Module, width: float) -> None:
        self._network, self._width, weights = network, width, list(network.parameters())
        self._optimizers = (
            ConvMuon([w for w in weights if w.ndim == 4], _CONVOLUTION_RATE, momentum=0.9),
            torch.optim.AdamW([w for w in weights if w.ndim != 4], _OTHER_RATE, weight_decay=0.02),
        )
