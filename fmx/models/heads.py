"""Giving a library's network the classifier that a checkpoint's owner put on it."""

import re

from torch import nn

from fmx.core.errors import FmxError
from fmx.core.progress import log
from fmx.models.weights import Weights


def weighted_layers(module: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}


def last_layer(module: nn.Module) -> tuple[str, nn.Conv2d | nn.Linear]:
    return weighted_layers(module).popitem()


def fit_head(module: nn.Module, last: str, weights: Weights) -> None:
    """Replace the layer named `last`, or the Sequential that holds it, if the weights there are of another shape."""
    own = module.state_dict()

    def differs(place: str, but: str = "") -> bool:
        ours, theirs = (
            {
                key: value.shape
                for key, value in each.items()
                if key.startswith(f"{place}.") and not key.startswith(f"{but}.")
            }
            for each in (own, weights)
        )
        return ours != theirs

    holder = last.rpartition(".")[0]
    is_replaced_whole = holder and isinstance(module.get_submodule(holder), nn.Sequential) and differs(holder, but=last)
    place = holder if is_replaced_whole else last
    saved = {key.removeprefix(f"{place}."): value for key, value in weights.items() if key.startswith(f"{place}.")}
    if saved and differs(place) and isinstance(module.get_submodule(last), nn.Linear):
        module.set_submodule(place, _layer(saved) if "weight" in saved else _sequence(saved, place))


def _layer(weights: Weights) -> nn.Module:
    weight = weights["weight"]
    if weight.ndim == 2:
        return nn.Linear(weight.shape[1], len(weight), bias="bias" in weights)
    return nn.BatchNorm1d(len(weight)) if "running_mean" in weights else nn.LayerNorm(len(weight))


def _sequence(weights: Weights, place: str) -> nn.Sequential:
    """Layers without weights leave only a gap in the numbers. The first gap after a hidden layer is its activation."""
    if not all(re.fullmatch(r"\d{1,2}\.\w+", key) for key in weights):
        raise FmxError(
            f"{place} was replaced by a module of your own; pass the whole network with --arch FILE.py:CLASS"
        )
    layers: list[nn.Module] = []
    needs_activation = False
    for index in range(1 + max(int(key.partition(".")[0]) for key in weights)):
        own = {key.partition(".")[2]: value for key, value in weights.items() if key.startswith(f"{index}.")}
        if "weight" in own:
            layers.append(_layer(own))
            needs_activation = needs_activation or isinstance(layers[-1], nn.Linear)
        else:
            layers.append(nn.ReLU() if needs_activation else nn.Identity())
            needs_activation = False
    if any(isinstance(layer, nn.ReLU) for layer in layers):
        log.warning(f"assumed a ReLU between the layers of {place}; for another activation, pass --arch FILE.py:CLASS")
    return nn.Sequential(*layers)
