"""timm's architectures, pretrained or with a user's checkpoint."""

import math
import warnings
from typing import Any

import timm
from timm.data import infer_imagenet_subset

from fmx.core.errors import FmxError, first_line
from fmx.data.labels import ClassNames, names_in_json
from fmx.models.builders import Built
from fmx.models.checkpoints import Checkpoint
from fmx.models.heads import fit_head
from fmx.models.saved_settings import timm_name
from fmx.models.weights import Weights, input_channels, load_strictly, network_weights
from fmx.models.zoos import DownloadError, check_name, colour_fields, imagenet_names

Size = tuple[int, int]

# Saved arguments that change what a network computes, and the names that `create_model` has for them.
_SAVED_ARGUMENTS = {"gp": "global_pool", "global_pool": "global_pool", "bn_eps": "bn_eps"}


def from_timm(name: str, checkpoint: Checkpoint | None, size: Size | None) -> Built:
    if ":" not in name:
        check_name("timm", name.partition(".")[0], timm.list_models())
    module, trained_size = (_pretrained(name), None) if checkpoint is None else _fitted(name, checkpoint, size)
    config = module.pretrained_cfg
    if config.get("crop_mode", "center") not in ("center", "squash"):
        raise FmxError(f"fmx cannot reproduce timm's crop mode {config['crop_mode']!r}")
    recipe = {
        "size": tuple(config["input_size"][1:]),
        "resize": "stretch" if config.get("crop_mode") == "squash" else "short-side",
        "crop": min(1.0, config["crop_pct"]),
        "filter": config["interpolation"],
        **colour_fields(input_channels(module.state_dict()) or 3, config["mean"], config["std"]),
    }
    built_for = (trained_size or recipe["size"]) if config.get("fixed_input_size") else None
    fixed = {"size": built_for} if built_for and "pos_embed" in module.state_dict() else {}
    if built_for and size and size != built_for:
        if not hasattr(module, "set_input_size"):
            raise FmxError(f"{name} takes only the size that it was trained at, {built_for}; drop --size")
        module.set_input_size(img_size=size)
    if checkpoint is None:
        return Built(module, known=recipe, names=_names(module))
    return Built(module, known=fixed, assumed=recipe, names=_names(module), names_are_assumed=True)


def _pretrained(name: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return timm.create_model(name, pretrained=True)
    except Exception as error:  # the hub's client has errors of its own
        raise DownloadError(name, error) from error


def _untrained(name: str, arguments: dict[str, Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return timm.create_model(name, pretrained=False, checkpoint_path=None, **arguments)
    except Exception as error:
        raise FmxError(f"timm cannot build {name} with {arguments}: {first_line(error)}") from error


def _fitted(name: str, checkpoint: Checkpoint, size: Size | None) -> tuple[Any, Size | None]:
    """Return the loaded network and, if its weights are for one size alone, that size."""
    saved = checkpoint.settings
    if (saved_name := timm_name(saved)) and saved_name.partition(".")[0] == name:
        name = saved_name  # its tag says whose preprocessing training began from
    arguments = {ours: saved[theirs] for theirs, ours in _SAVED_ARGUMENTS.items() if saved.get(theirs)}
    arguments |= saved.get("model_kwargs") or {}
    module = _untrained(name, arguments)
    config, weights = module.pretrained_cfg, network_weights(checkpoint.weights, module.state_dict())
    stem, head = (each if isinstance(each, str) else each[0] for each in (config["first_conv"], config["classifier"]))
    if f"{stem}.weight" in weights:
        arguments["in_chans"] = weights[f"{stem}.weight"].shape[1]
    if f"{head}.weight" in weights:
        arguments["num_classes"] = len(weights[f"{head}.weight"])
    if "fc_norm.weight" in weights and "fc_norm.weight" not in module.state_dict():
        arguments.setdefault("global_pool", "avg")  # a transformer has this layer when it pools its tokens
    trained_size = _trained_size(module, weights, size) if config.get("fixed_input_size") else None
    module = _untrained(name, arguments | ({"img_size": trained_size} if trained_size else {}))
    fit_head(module, head, weights)
    load_strictly(module, weights, "check --arch and --size" if config.get("fixed_input_size") else "check --arch")
    return module, trained_size


def _trained_size(module: Any, weights: Weights, size: Size | None) -> Size | None:
    """A transformer has a position embedding for each patch."""
    if "pos_embed" not in weights or weights["pos_embed"].ndim != 3 or not hasattr(module, "patch_embed"):
        return size
    embedding = module.patch_embed
    patches = weights["pos_embed"].shape[1] - (module.pos_embed.shape[1] - embedding.num_patches)
    height, width = embedding.patch_size
    if size and (size[0] // height) * (size[1] // width) == patches:
        return size
    if math.isqrt(patches) ** 2 != patches:
        raise FmxError(f"the checkpoint was trained on {patches} patches, which is no square; pass its --size HxW")
    return math.isqrt(patches) * height, math.isqrt(patches) * width


def _names(module: Any) -> ClassNames | None:
    own = module.pretrained_cfg.get("label_names")
    if own and len(own) == module.num_classes:
        return names_in_json(own, "label_names")
    head = module.get_classifier()
    is_own_head = getattr(head, "out_features", getattr(head, "out_channels", 0)) == module.num_classes
    subset = infer_imagenet_subset(module) if is_own_head or isinstance(head, tuple) else None
    return imagenet_names(subset) if subset else None
