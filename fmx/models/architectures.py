"""From `--arch` and a checkpoint to a PyTorch module, with all that is known about its labels and preprocessing."""

import os
import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import asdict, replace
from torch import nn

from fmx.core.card import Card, Source, Task
from fmx.core.errors import FmxError, some
from fmx.core.files import StrPath, sha256
from fmx.core.progress import log
from fmx.data.class_matching import are_garments
from fmx.data.labels import ClassNames, Labels, read_labels
from fmx.data.recipes import Recipe, as_flags, given_fields, revised
from fmx.data.tables import read_text
from fmx.models import builders, user_code
from fmx.models.checkpoints import BUNDLED_CHECKPOINT, DEFAULT_CHECKPOINT, Checkpoint, read_checkpoint
from fmx.models.hugging_face import from_hugging_face, is_timm_folder
from fmx.models.saved_settings import saved_labels, saved_recipe, timm_name, torchvision_name
from fmx.models.weights import weights_hash

RECIPE_FLAGS = ("size", "resize", "crop", "filter", "mean", "std")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a checkpoint does not say about itself."""

    arch: str | None = None
    options: dict[str, bool | int | float] = field(default_factory=dict)  # padding, transform_input
    labels: Labels | None = None
    preprocessing: Recipe | None = None
    task: Task | None = None
    weights: str | None = None  # the key or prefix to take, where a checkpoint has several sets
    trust_pickle: bool = False


class Loaded(NamedTuple):
    module: nn.Module
    card: Card
    assumed: frozenset[str] = frozenset()  # "labels", and the recipe's fields that nothing stated
    given: frozenset[str] = frozenset()  # those that the user stated, who may be mistaken too


def load_model(path: StrPath | None, spec: ModelSpec, exported: Card | None = None) -> Loaded:
    """Build the module and its card. `exported` is the card of a file that was made from it earlier."""
    arch = spec.arch or _recorded_architecture(exported)
    if path is None and spec.arch is None and _is_last_trained(exported):
        path = DEFAULT_CHECKPOINT
        log.info(f"checkpoint {path}")
    if path is None and arch in (None, "googlenet"):
        if arch is None and exported is None and (own := sorted(DEFAULT_CHECKPOINT.parent.glob("*.pth"))):
            raise FmxError(f"name the checkpoint, such as {own[0]}; for the bundled GoogLeNet, pass --arch googlenet")
        path = BUNDLED_CHECKPOINT
        log.info("checkpoint: the bundled Fashion-MNIST GoogLeNet")
    path = path if arch and user_code.is_user_code(arch) else _whole_folder(path)
    is_folder = path is not None and os.path.isdir(path)
    definitions = user_code.definitions(arch) if arch and user_code.is_user_code(arch) else nullcontext()
    with definitions as names, torch.random.fork_rng(devices=[]):  # new layers draw random weights
        checkpoint = None if path is None or is_folder else read_checkpoint(path, spec.trust_pickle, spec.weights)
        recorded = (checkpoint.card if checkpoint else None) or exported
        stated = saved_recipe(checkpoint.settings) if checkpoint and not checkpoint.card else {}
        stated |= asdict(recorded.preprocessing) if recorded and recorded.preprocessing else {}
        size = (stated | given_fields(spec.preprocessing)).get("size")
        if path is not None and is_folder:
            built = _from_folder(Path(path), size)
            arch = type(built.module).__name__
        else:
            arch = spec.arch or _recorded_architecture(recorded) or _saved_architecture(checkpoint, recorded)
            built = _build(arch, checkpoint, (recorded.source.options if recorded else {}) | spec.options, names, size)
    if unused := spec.options.keys() - built.options.keys():
        raise FmxError(f"{arch} has no setting {some(sorted(unused))}")
    for name, value in built.options.items() if not recorded else ():
        if name != "width":
            log.info(f"{'using' if name in spec.options or not checkpoint else 'assumed'} {name} = {value}")
    digest = weights_hash(built.module) if is_folder else sha256(path) if path else ""
    source = Source(architecture=user_code.without_folders(arch), options=built.options, sha256=digest)
    saved_names = saved_labels(checkpoint.settings) if checkpoint else None
    return _described(built, replace(recorded or Card(), source=source), spec, stated, saved_names)


def _is_last_trained(exported: Card | None) -> bool:
    return DEFAULT_CHECKPOINT.is_file() and (exported is None or exported.source.sha256 == sha256(DEFAULT_CHECKPOINT))


def _described(
    built: builders.Built, card: Card, spec: ModelSpec, stated: dict[str, Any], saved: ClassNames | None
) -> Loaded:
    """The user's word comes first, then what the file states, then the architecture's conventions."""
    given, known = given_fields(spec.preprocessing), built.known | stated
    names = read_labels(spec.labels) if spec.labels is not None else None if card.labels else saved or built.names
    if names:
        card = replace(card, labels=names.labels, aliases=names.aliases)
    conventions = built.assumed if are_garments(card.labels) else built.assumed | {"garment": False}
    recipe = revised(conventions | known, spec.preprocessing)
    assumed = {name for name in RECIPE_FLAGS if name not in known and name not in given}
    if assumed:
        log.info(f"assumed preprocessing: {as_flags({n: getattr(recipe, n) for n in RECIPE_FLAGS if n in assumed})}")
    if known.keys() & RECIPE_FLAGS and not card.preprocessing:
        log.info(f"preprocessing, with what the weights record: {recipe}")
    if not card.labels or (names and names is built.names and built.names_are_assumed):
        assumed.add("labels")
    card = replace(card, preprocessing=recipe, task=spec.task or built.task or card.task)
    stated_by_user = {*given, *(["labels"] if spec.labels is not None else [])}
    return Loaded(built.module.float().eval(), card, frozenset(assumed), frozenset(stated_by_user))


def _from_folder(folder: Path, size: tuple[int, int] | None) -> builders.Built:
    if is_timm_folder(folder):
        return _build(f"timm:local-dir:{folder}", None, {}, None, size)
    return from_hugging_face(folder)


def _build(
    arch: str,
    checkpoint: Checkpoint | None,
    options: builders.Options,
    names: dict[str, Any] | None,
    size: tuple[int, int] | None,
) -> builders.Built:
    family, _, name = arch.partition(":")
    if checkpoint and checkpoint.module:
        return builders.own_module(checkpoint.module)
    if family == "torchvision":
        from fmx.models.torchvision_networks import from_torchvision

        return from_torchvision(name, checkpoint, options, size)
    if family == "timm":
        from fmx.models.timm_networks import from_timm

        return from_timm(name, checkpoint, size)
    if names is not None:
        return user_code.from_user_code(arch, names, checkpoint)
    if arch not in ("googlenet", "resnet"):
        raise FmxError(
            f"unknown --arch {arch!r}; use googlenet, resnet, torchvision:NAME, timm:NAME or FILE.py:CALLABLE"
        )
    if checkpoint is None:
        raise FmxError(f"{arch} needs a checkpoint; make one with fmx train --arch {arch}")
    return builders.googlenet(checkpoint, options) if arch == "googlenet" else builders.resnet(checkpoint)


def _recorded_architecture(card: Card | None) -> str | None:
    """Return the card's architecture, unless building it would run code that a file chose."""
    arch = card.source.architecture if card else ""
    family, _, name = arch.partition(":")
    return arch if arch in ("googlenet", "resnet") or (family in ("torchvision", "timm") and ":" not in name) else None


def _saved_architecture(checkpoint: Checkpoint | None, recorded: Card | None) -> str:
    for library, saved_name in (("timm", timm_name), ("torchvision", torchvision_name)):
        if checkpoint and (name := saved_name(checkpoint.settings)) and ":" not in name:
            return f"{library}:{name}"
    if checkpoint and not checkpoint.module and recorded and user_code.is_user_code(recorded.source.architecture):
        raise FmxError(f"fmx runs no code that a file names; pass --arch {recorded.source.architecture} yourself")
    return builders.recognise(checkpoint)


def _whole_folder(path: StrPath | None) -> StrPath | None:
    """The weights in a Hugging Face folder mean what the config beside them says."""
    file = Path(path or "")
    config = file.with_name("config.json") if file.name in ("model.safetensors", "pytorch_model.bin") else None
    if config and config.is_file() and re.search('"(model_type|pretrained_cfg)"', read_text(config)):
        return file.parent
    if path and not file.exists() and re.fullmatch(r"[\w-]+/[\w.-]+", str(path)) and not file.parent.exists():
        raise FmxError(
            f"{path} does not exist; if it is on the Hugging Face hub, run hf download {path} --local-dir DIR"
        )
    return path
