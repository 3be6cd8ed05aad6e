"""torchvision's and timm's architectures, pretrained or with a user's checkpoint."""

import difflib
import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from fmx.core.errors import FmxError, first_line, some
from fmx.models.builders import Built, Options
from fmx.models.checkpoints import Checkpoint, find_weight, load_strictly

_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")
_IMAGENET_CLASSES = 1000


def from_torchvision(name: str, checkpoint: Checkpoint | None, options: Options) -> Built:
    from torchvision import models

    _check_name("torchvision", name, models.list_models(models))
    weights = models.get_model_weights(name)["DEFAULT"]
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
            module = models.get_model(name, weights=weights, **settings)
        except (OSError, RuntimeError) as error:
            raise _download_error(name, error) from error
    else:
        without_extras = {"aux_logits": False, "init_weights": False} if settings else {}
        module = models.get_model(name, **settings, **without_extras)
        _fit_ends(module, checkpoint)
        load_strictly(module, checkpoint.weights, ignore=_AUXILIARY_HEADS)
    preset = weights.transforms()
    size = preset.crop_size[0]
    recipe = {"size": (size, size), "resize": "short-side", "crop": size / preset.resize_size[0]}
    recipe |= {"filter": preset.interpolation.value, **_colour(module, preset.mean, preset.std)}
    is_imagenet = _layers(module)[-1][1].weight.shape[0] == _IMAGENET_CLASSES
    labels, aliases = (tuple(weights.meta["categories"]), _wordnet_ids()) if is_imagenet else ((), {})
    return Built(module, recipe, labels, aliases, settings, pretrained=checkpoint is None)


def from_timm(name: str, checkpoint: Checkpoint | None) -> Built:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if ":" not in name:
        _check_name("timm", name.partition(".")[0], timm.list_models())
    try:
        with warnings.catch_warnings(action="ignore"):
            module: Any = timm.create_model(name, pretrained=checkpoint is None)
    except Exception as error:  # the hub's client has errors of its own
        raise _download_error(name, error) from error
    config = module.pretrained_cfg
    if checkpoint:
        head = config["classifier"] if isinstance(config["classifier"], str) else config["classifier"][0]
        classifier = find_weight(checkpoint.weights, f"{head}.weight")
        if classifier is not None and len(classifier) != module.num_classes:
            module.reset_classifier(len(classifier))
        _fit_ends(module, checkpoint)
        load_strictly(module, checkpoint.weights, ignore=_AUXILIARY_HEADS)
    if config.get("crop_mode", "center") not in ("center", "squash"):
        raise FmxError(f"fmx cannot reproduce timm's crop mode {config['crop_mode']!r}")
    recipe = {
        "size": tuple(config["input_size"][1:]),
        "resize": "stretch" if config.get("crop_mode") == "squash" else "short-side",
        "crop": min(1.0, config["crop_pct"]),
        "filter": config["interpolation"],
        **_colour(module, config["mean"], config["std"]),
    }
    labels, aliases = tuple(config.get("label_names") or ()), {}
    if len(labels) != module.num_classes:
        labels = ()
        if (subset := infer_imagenet_subset(module)) is not None:
            info = ImageNetInfo(subset)
            labels = tuple(info.index_to_description(index) for index in range(info.num_classes()))
            aliases = _wordnet_ids(subset)
    return Built(module, recipe, labels, aliases, pretrained=checkpoint is None)


def _wordnet_ids(subset: str = "imagenet-1k") -> dict[str, int]:
    from timm.data import ImageNetInfo

    return {name: index for index, name in enumerate(ImageNetInfo(subset).label_names())}


def _layers(module: nn.Module) -> list[tuple[str, nn.Conv2d | nn.Linear]]:
    return [(name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def _fit_ends(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Give the first layer the checkpoint's channels, and the last its classes."""
    layers = _layers(module)
    for (name, layer), axis in ((layers[0], 1), (layers[-1], 0)):
        saved = find_weight(checkpoint.weights, f"{name}.weight")
        shape = list(layer.weight.shape)
        if saved is None or saved.ndim != len(shape):
            continue
        shape[axis] = saved.shape[axis]
        layer.weight = nn.Parameter(layer.weight.new_empty(shape))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.new_empty(shape[0]))


def _colour(module: nn.Module, mean: Sequence[float], std: Sequence[float]) -> dict[str, Any]:
    """ImageNet's statistics say nothing about a model with other channels, so those are left to the user."""
    channels = _layers(module)[0][1].weight.shape[1]
    return {"channels": channels} | ({"mean": tuple(mean), "std": tuple(std)} if channels == len(mean) else {})


def _check_name(library: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known)
        raise FmxError(f"{library} has no model {name!r}" + (f"; did you mean {some(close)}?" if close else ""))


def _download_error(name: str, error: Exception) -> FmxError:
    return FmxError(f"cannot get pretrained weights for {name} ({first_line(error)}); pass a checkpoint")
