"""Building fmx's own architectures to fit a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fmx.core.card import Task
from fmx.core.errors import FmxError
from fmx.data.labels import FASHION_MNIST, ClassNames
from fmx.data.recipes import UNIT_RANGE
from fmx.models.checkpoints import Checkpoint
from fmx.models.googlenet import GoogLeNet
from fmx.models.programs import Program
from fmx.models.resnet import ResNet
from fmx.models.weights import Weights, find_weight, input_channels, load_strictly

Options = dict[str, bool | int | float]


@dataclass(frozen=True)
class Built:
    module: nn.Module
    known: dict[str, Any] = field(default_factory=dict)  # the recipe's fields that the weights or their publisher state
    assumed: dict[str, Any] = field(default_factory=dict)  # those that are only usual for the architecture
    names: ClassNames | None = None
    names_are_assumed: bool = False
    task: Task | None = None
    options: Options = field(default_factory=dict)


def recognise(checkpoint: Checkpoint | None) -> str:
    if checkpoint and checkpoint.module:
        return type(checkpoint.module).__name__
    for arch, key in (("googlenet", "block3.0.p1_1.weight"), ("resnet", "stages.0.3.conv1.weight")):
        if checkpoint and find_weight(checkpoint.weights, key) is not None:
            return arch
    raise FmxError(
        "the checkpoint does not say its architecture; pass --arch torchvision:NAME, timm:NAME or FILE.py:CALLABLE"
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
    recipe = {"channels": channels, "size": (224, 224), "garment": is_tutorial, **UNIT_RANGE}
    names = ClassNames(FASHION_MNIST, {}) if is_tutorial else None
    options = {"width": width, "padding": padding}
    return Built(module, assumed=recipe, names=names, names_are_assumed=True, options=options)


def resnet(checkpoint: Checkpoint) -> Built:
    channels, classes, features = _ends(checkpoint.weights, "stages.0.0.weight", "head.2.weight", ResNet)
    width = float(checkpoint.card.source.options.get("width", 1)) if checkpoint.card else features / 128
    module = ResNet(channels, classes, width)
    load_strictly(module, checkpoint.weights)
    return Built(module, assumed={"channels": channels, "size": (32, 32), **UNIT_RANGE}, options={"width": width})


def own_module(module: nn.Module) -> Built:
    if isinstance(module, Program) and len(shape := module.input_shape) == 3 and all(isinstance(n, int) for n in shape):
        return Built(module, known={"channels": shape[0], "size": shape[1:]})
    channels = input_channels(module.state_dict())
    return Built(module, known={"channels": channels} if channels else {})


def _ends(weights: Weights, first_key: str, last_key: str, kind: type[nn.Module]) -> tuple[int, int, int]:
    """Return the input channels, the classes and the classifier's input features."""
    first, last = find_weight(weights, first_key), find_weight(weights, last_key)
    if first is None or last is None or (first.ndim, last.ndim) != (4, 2):
        load_strictly(kind(), weights)  # names the keys that are wrong
    assert first is not None and last is not None
    return first.shape[1], last.shape[0], last.shape[1]
