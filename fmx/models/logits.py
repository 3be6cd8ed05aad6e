"""Taking the logits from a network that returns several things."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fmx.core.errors import FmxError, some

WRAPPED_NAME = "network"

_USUAL_NAMES = ("logits", "out", "output", "scores", "pred", "preds", "probs")


class Logits(nn.Module):
    def __init__(self, network: nn.Module, key: str | int) -> None:
        super().__init__()
        self.network, self._key = network, key

    def forward(self, x: Tensor) -> Tensor:
        return _parts(self.network(x))[self._key]


def returning_logits(module: nn.Module, output: Any, classes: int) -> nn.Module:
    """Wrap a module whose `output` is a dict or a tuple. `classes` is 0 if their number is not known."""
    if isinstance(output, Tensor):
        return module
    widths = {key: part.shape[1] for key, part in _parts(output).items() if _is_scores(part)}
    if not widths:
        raise FmxError(f"forward must return a float tensor of scores, or hold one in its {type(output).__name__}")
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    width = classes or (layers[-1].out_features if layers else 0)
    keys = [key for key in _USUAL_NAMES if key in widths][:1] or [key for key in widths if widths[key] == width][:1]
    if not keys and len(widths) > 1:
        raise FmxError(
            f"forward's outputs {some(widths)} could each be the logits; pass --labels, whose count will tell"
        )
    return Logits(module, (keys or list(widths))[0]).eval()


def _is_scores(part: object) -> bool:
    return isinstance(part, torch.Tensor) and part.is_floating_point() and part.ndim == 2


def _parts(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()
    return dict(enumerate(output)) if isinstance(output, tuple | list) else getattr(output, "__dict__", {})
