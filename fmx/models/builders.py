"""Building fmx's own architectures to fit a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fmx.core.errors import FmxError
from fmx.data.labels import FASHION_MNIST, simplified
from fmx.models.checkpoints import Checkpoint, Weights, find_weight, load_strictly
from fmx.models.googlenet import GoogLeNet
from fmx.models.resnet import ResNet

Options = dict[str, bool | int | float]

_UNIT_RANGE = {"mean": (0.0,), "std": (1.0,)}


@dataclass(frozen=True)
class Built:
    module: nn.Module
    preprocessing: dict[str, Any]  # the fields of the recipe that are known or conventional
    labels: tuple[str, ...] = ()
    aliases: dict[str, int] = field(default_factory=dict)
    options: Options = field(default_factory=dict)
    pretrained: bool = False


def recognise(checkpoint: Checkpoint | None) -> str:
    if checkpoint and checkpoint.module:
        return type(checkpoint.module).__name__
    for arch, key in (("googlenet", "block3.0.p1_1.weight"), ("resnet", "stages.0.3.conv1.weight")):
        if checkpoint and find_weight(checkpoint.weights, key) is not None:
            return arch
    raise FmxError(
        "the checkpoint does not say its architecture; pass --arch torchvision:NAME, timm:NAME or FILE.py:CALLABLE"
    )


def are_garments(labels: Sequence[str]) -> bool:
    """Say whether these are Fashion-MNIST's classes, however a few of them are spelled."""
    return (
        len(labels) == len(FASHION_MNIST) and len({*map(simplified, labels)} & {*map(simplified, FASHION_MNIST)}) >= 6
    )


def googlenet(checkpoint: Checkpoint, options: Options) -> Built:
    channels, classes, features = _ends(checkpoint.weights, "block1.0.weight", "block5.4.weight", GoogLeNet)
    padding = options.get("padding", 3 if channels == 1 else 1 if classes == 5 else None)
    if padding is None:
        raise FmxError(
            "no weight shows the padding of block2's 3x3 convolution; pass --padding 3 (tutorial) or 1 (paper)"
        )
    width = float(options.get("width", features / 1024))
    module = GoogLeNet(channels, classes, width, int(padding))
    load_strictly(module, checkpoint.weights)
    is_tutorial = (channels, classes) == (1, 10)
    recipe = {"channels": channels, "size": (224, 224), "garment": is_tutorial, **_UNIT_RANGE}
    return Built(module, recipe, FASHION_MNIST if is_tutorial else (), options={"width": width, "padding": padding})


def resnet(checkpoint: Checkpoint) -> Built:
    channels, classes, features = _ends(checkpoint.weights, "stages.0.0.weight", "head.2.weight", ResNet)
    width = float(checkpoint.card.source.options.get("width", 1)) if checkpoint.card else features / 128
    module = ResNet(channels, classes, width)
    load_strictly(module, checkpoint.weights)
    return Built(module, {"channels": channels, "size": (32, 32), **_UNIT_RANGE}, options={"width": width})


def own_module(module: nn.Module) -> Built:
    channels = input_channels(module.state_dict())
    return Built(module, {"channels": channels} if channels else {})


def input_channels(weights: Weights) -> int | None:
    """Return the channels of the first convolution that can take a picture."""
    return next((weight.shape[1] for weight in layer_weights(weights, 4) if weight.shape[1] in (1, 3)), None)


def layer_weights(weights: Weights, rank: int) -> list[Tensor]:
    return [w for key, w in weights.items() if "weight" in key and not nn.parameter.is_lazy(w) and w.ndim == rank]


def _ends(weights: Weights, first_key: str, last_key: str, kind: type[nn.Module]) -> tuple[int, int, int]:
    """Return the input channels, the classes and the classifier's input features."""
    first, last = find_weight(weights, first_key), find_weight(weights, last_key)
    if first is None or last is None or (first.ndim, last.ndim) != (4, 2):
        load_strictly(kind(), weights)  # names the keys that are wrong
    assert first is not None and last is not None
    return first.shape[1], last.shape[0], last.shape[1]
