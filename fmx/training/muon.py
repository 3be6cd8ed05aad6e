"""Muon for convolutions that a BatchNorm follows.

`torch.optim.Muon` takes only matrices and always iterates in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic coefficients


class ConvMuon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum. Weights keep their norm, so `lr` is the relative step."""

    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                nesterov = weight.grad.add(velocity, alpha=group["momentum"]).flatten(1)
                norm = weight.norm()
                length = group["lr"] * norm / min(nesterov.shape) ** 0.5
                weight.sub_(length * _orthogonalise(nesterov).view(weight.shape))
                weight.mul_(norm / weight.norm())


def _orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T.contiguous()
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
