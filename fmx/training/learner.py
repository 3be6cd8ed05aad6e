"""A network while it trains, with its optimizers and its loss."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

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
    def __init__(
        self,
        network: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        device: torch.device,
        multi_label: bool = False,
        label_weight: float = 1.0,  # against a teacher's 1
    ) -> None:
        self._network, self._optimizers, self._device = network, optimizers, device
        self._multi_label, self._label_weight = multi_label, label_weight
        is_cuda = device.type == "cuda"
        has_bfloat16 = torch.cuda.is_bf16_supported() if is_cuda else torch.cpu.get_capabilities().get("avx512_bf16")
        self._autocast = torch.autocast(device.type, torch.bfloat16, enabled=bool(has_bfloat16))

    def grow_to(self, width: float) -> None:
        """Only a network that starts from nothing has a width to choose."""

    def learn(self, images: np.ndarray, labels: np.ndarray | None, taught: np.ndarray | None, rate: float) -> float:
        """Take one step towards the labels and a teacher's logits, at a share of the full rate. Return the loss."""
        self._start_learning()
        wanted = (None if each is None else torch.from_numpy(each).to(self._device) for each in (labels, taught))
        loss = self._loss(self._forward(images), *wanted)
        loss.backward()
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.setdefault("full_lr", group["lr"])
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def answers(self, images: np.ndarray) -> np.ndarray:
        self._network.eval()
        return self._per_class(self._forward(images)).argmax(1).cpu().numpy()

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"network": self._network.state_dict(), "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        self._network.load_state_dict(state["network"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _start_learning(self) -> None:
        self._network.train()

    def _forward(self, images: np.ndarray) -> Tensor:
        with self._autocast:
            return self._network(torch.from_numpy(images).to(self._device, memory_format=torch.channels_last)).float()

    def _loss(self, logits: Tensor, labels: Tensor | None, taught: Tensor | None) -> Tensor:
        logits, terms = self._per_class(logits), []
        if labels is not None:
            terms.append((self._label_weight, self._label_loss(logits, labels)))
        if taught is not None:
            terms.append((1.0, self._teacher_loss(logits, self._per_class(taught))))
        return torch.stack([weight * term for weight, term in terms]).sum() / sum(weight for weight, _ in terms)

    def _per_class(self, logits: Tensor) -> Tensor:
        is_binary = logits.shape[1] == 1 and not self._multi_label
        return torch.cat([torch.zeros_like(logits), logits], dim=1) if is_binary else logits

    def _label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self._multi_label:
            return binary_cross_entropy_with_logits(logits, targets.float())
        return cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING)

    def _teacher_loss(self, logits: Tensor, taught: Tensor) -> Tensor:
        ours, theirs = logits / _TEMPERATURE, taught / _TEMPERATURE
        if self._multi_label:
            return _TEMPERATURE * binary_cross_entropy_with_logits(ours, theirs.sigmoid())
        return _TEMPERATURE * cross_entropy(ours, theirs.softmax(1))


class GrowingLearner(Learner):
    """Starts from nothing, with BatchNorm as scaffolding, and at a width that can grow. Call `grow_to` first."""

    def __init__(self, build: Build, seed: int, device: torch.device) -> None:
        super().__init__(nn.Identity(), (), device)
        self._build, self._seed, self._width = build, seed, 0.0

    def grow_to(self, width: float) -> None:
        if width == self._width:
            return
        self._network, self._width = self._widened(width), width
        weights = list(self._network.parameters())
        self._optimizers = (
            ConvMuon([w for w in weights if w.ndim == 4], _CONVOLUTION_RATE, momentum=0.9),
            torch.optim.AdamW([w for w in weights if w.ndim != 4], _OTHER_RATE, weight_decay=0.02),
        )

    def weights(self) -> dict[str, Tensor]:
        """Return the weights so far, in the layout and at the width of the finished network."""
        return fold_batch_norm(self._network if self._width == 1 else self._widened(1)).state_dict()

    def state(self) -> dict[str, Any]:
        return super().state() | {"width": self._width}

    def restore(self, state: dict[str, Any]) -> None:
        self.grow_to(state["width"])
        super().restore(state)

    def _widened(self, width: float) -> nn.Module:
        torch.default_generator.manual_seed(self._seed)
        wide = self._build(width)
        add_batch_norm(wide)
        wide.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self._width:
            embed(self._network, wide)
        return wide
