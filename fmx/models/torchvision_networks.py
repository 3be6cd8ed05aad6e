"""torchvision's architectures, pretrained or with a user's checkpoint."""

import math
from collections import OrderedDict
from typing import Any

from torch import nn
from torchvision import models

from fmx.core.errors import FmxError
from fmx.models.builders import Built, Options
from fmx.models.checkpoints import Checkpoint
from fmx.models.heads import fit_head, weighted_layers
from fmx.models.weights import load_strictly, network_weights
from fmx.models.zoos import DownloadError, check_name, colour_fields, imagenet_names

_IMAGENET_CLASSES = 1000


def from_torchvision(name: str, checkpoint: Checkpoint | None, options: Options, size: tuple[int, int] | None) -> Built:
    check_name("torchvision", name, models.list_models(models))
    published = models.get_model_weights(name)["DEFAULT"]
    settings: Options = {}
    if name in ("googlenet", "inception_v3"):
        if checkpoint and "transform_input" not in options:
            raise FmxError(
                f"no checkpoint records {name}'s transform_input, and a wrong guess gives wrong answers. Pass "
                "--transform-input if training began from torchvision's pretrained weights, else --no-transform-input"
            )
        settings = {"transform_input": options.get("transform_input", True)}
    if checkpoint is None:
        try:
            module = models.get_model(name, weights=published, **settings)
        except (OSError, RuntimeError) as error:
            raise DownloadError(name, error) from error
    else:
        module = _fitted(
            name, checkpoint, settings | ({"aux_logits": False, "init_weights": False} if settings else {})
        )

    preset, layers = published.transforms(), list(weighted_layers(module).values())
    side = preset.crop_size[0]
    recipe = {"size": (side, side), "resize": "short-side", "crop": side / preset.resize_size[0]}
    recipe |= {
        "filter": preset.interpolation.value,
        **colour_fields(layers[0].weight.shape[1], preset.mean, preset.std),
    }
    fixed: dict[str, Any] = {}
    if isinstance(module, models.VisionTransformer):
        module = _resized(name, module, size[0]) if size and size[0] != module.image_size else module
        fixed = {"size": (module.image_size,) * 2}
    is_imagenet = len(layers[-1].weight) == _IMAGENET_CLASSES
    names = imagenet_names()._replace(labels=tuple(published.meta["categories"])) if is_imagenet else None
    if checkpoint is None:
        return Built(module, known=recipe | fixed, names=names, options=settings)
    return Built(module, known=fixed, assumed=recipe, names=names, names_are_assumed=True, options=settings)


def _fitted(name: str, checkpoint: Checkpoint, arguments: dict[str, Any]) -> nn.Module:
    module = models.get_model(name, **arguments)
    weights, (first, *_, last) = network_weights(checkpoint.weights, module.state_dict()), weighted_layers(module)
    if f"{last}.weight" in weights:
        arguments["num_classes"] = len(weights[f"{last}.weight"])
    if (positions := weights.get("encoder.pos_embedding")) is not None:
        arguments["image_size"] = math.isqrt(positions.shape[1] - 1) * module.patch_size
    module = models.get_model(name, **arguments)
    stem, saved = module.get_submodule(first), weights.get(f"{first}.weight")
    if saved is not None and saved.shape[1] != stem.in_channels:  # torchvision has no argument for the channels
        geometry = stem.out_channels, stem.kernel_size, stem.stride, stem.padding
        module.set_submodule(first, nn.Conv2d(saved.shape[1], *geometry, bias=f"{first}.bias" in weights))
    fit_head(module, last, weights)
    load_strictly(module, weights)
    return module


def _resized(name: str, module: models.VisionTransformer, side: int) -> nn.Module:
    if side % module.patch_size:
        raise FmxError(f"{name} needs a --size that is a multiple of its patch, {module.patch_size}")
    weights = models.vision_transformer.interpolate_embeddings(
        side, module.patch_size, OrderedDict(module.state_dict())
    )
    return _fitted(name, Checkpoint(weights), {})
