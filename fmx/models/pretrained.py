"""A library's pretrained network, with an untrained classifier for other classes."""

from msgspec.structs import replace
from torch import nn

from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.models.architectures import ModelSpec, load_model
from fmx.models.heads import last_layer
from fmx.models.zoos import DownloadError


def load_pretrained(arch: str, weights: StrPath | None, size: int | None, card: Card) -> tuple[nn.Module, Card]:
    """Return the network for the card's labels, and the card with its source and preprocessing."""
    options = {"transform_input": True} if arch in ("torchvision:googlenet", "torchvision:inception_v3") else {}
    try:
        loaded = load_model(weights, ModelSpec(arch=arch, options=dict(options), preprocessing={"size": size}))
    except DownloadError as error:
        raise FmxError(
            f"{error.cause}. Download them elsewhere and pass --pretrained FILE, "
            "or train from scratch with --arch resnet"
        ) from error
    module = loaded.module
    if arch.startswith("timm:"):
        module.reset_classifier(len(card.labels))  # type: ignore[operator]
    else:
        _reset_torchvision_classifier(module, len(card.labels))
    return module, replace(card, preprocessing=loaded.card.preprocessing, source=replace(loaded.card.source, sha256=""))


def _reset_torchvision_classifier(module: nn.Module, classes: int) -> None:
    if getattr(module, "AuxLogits", None):  # Inception v3 would give a second output while it trains
        module.AuxLogits, module.aux_logits = None, False  # type: ignore[assignment]
    name, old = last_layer(module)
    features = old.weight.shape[1]
    module.set_submodule(
        name, nn.Linear(features, classes) if old.weight.ndim == 2 else nn.Conv2d(features, classes, 1)
    )
