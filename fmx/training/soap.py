"""SOAP (Vyas and others, 2024): Adam along the principal axes of each weight's gradients.

With BatchNorm folded in, channels are strongly correlated, and plain Adam spends a short run undoing its own steps.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_MOMENTUM, _VARIANCE_MEMORY, _AXES_MEMORY = 0.9, 0.99, 0.95
_STEPS_BETWEEN_AXES = 16
_WIDEST = 512  # a wider dimension costs more to rotate than that gains


class Soap(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.sub_(self._direction(weight, weight.grad).reshape(weight.shape), alpha=group["lr"])

    def _direction(self, weight: Tensor, gradient: Tensor) -> Tensor:
        gradient = (gradient.flatten(2) if gradient.ndim > 2 else gradient).squeeze().contiguous()
        if not (state := self.state[weight]):
            sizes = gradient.shape if gradient.ndim > 1 else ()
            state["grams"] = [gradient.new_zeros(size, size) if size <= _WIDEST else None for size in sizes]
            state |= {"steps": 0, "mean": torch.zeros_like(gradient), "variance": torch.zeros_like(gradient)}
        for dimension, gram in enumerate(state["grams"]):
            if gram is not None:
                rows = gradient.movedim(dimension, 0).flatten(1)
                gram.addmm_(rows, rows.T, beta=_AXES_MEMORY)
        if state["steps"] % _STEPS_BETWEEN_AXES == 0:
            state["axes"] = [None if gram is None else _principal_axes(gram) for gram in state["grams"]]
        state["steps"] += 1
        steps, axes = state["steps"], state["axes"]
        state["mean"].lerp_(gradient, (1 - _MOMENTUM) / (1 - _MOMENTUM**steps))
        state["variance"].lerp_(_rotated(gradient, axes) ** 2, (1 - _VARIANCE_MEMORY) / (1 - _VARIANCE_MEMORY**steps))
        # Where the axes have just changed, a variance may be far too small.
        direction = (_rotated(state["mean"], axes) / (state["variance"].sqrt() + 1e-12)).clamp_(-1, 1)
        return _rotated(direction, [None if each is None else each.T for each in axes])


def _principal_axes(gram: Tensor) -> Tensor:
    """A loss that is not finite is the trainer's to report."""
    return torch.linalg.eigh(gram.nan_to_num().double()).eigenvectors.float()


def _rotated(tensor: Tensor, axes: Sequence[Tensor | None]) -> Tensor:
    """Each turn moves the first dimension to the end, so all are back in place after the last."""
    for each in axes:
        tensor = tensor.movedim(0, -1) if each is None else torch.tensordot(tensor, each, dims=([0], [0]))
    return tensor
