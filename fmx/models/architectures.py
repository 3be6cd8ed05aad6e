"""From `--arch` and a checkpoint to a PyTorch module, with all that is known about its labels and preprocessing."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import asdict, replace
from torch import nn

from fmx.core.card import Card, Source
from fmx.core.errors import FmxError, some
from fmx.core.files import StrPath, sha256
from fmx.core.progress import log
from fmx.data.labels import Labels, read_labels
from fmx.models import builders, user_code
from fmx.models.checkpoints import BUNDLED_CHECKPOINT, Checkpoint, read_checkpoint
from fmx.runtime.card_overrides import Recipe, revised


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a checkpoint does not say about itself."""

    arch: str | None = None
    options: dict[str, bool | int | float] = field(default_factory=dict)  # padding, transform_input
    labels: Labels | None = None
    preprocessing: Recipe | None = None
    trust_pickle: bool = False


def load_model(path: StrPath | None, spec: ModelSpec, exported: Card | None = None) -> tuple[nn.Module, Card]:
    """Build the module and its card. `exported` is the card of a file that was made from it earlier."""
    arch = spec.arch or _recorded_architecture(exported)
    if path is None and arch in (None, "googlenet"):
        path = BUNDLED_CHECKPOINT
    with user_code.definitions(arch) if arch and user_code.is_user_code(arch) else nullcontext() as names:
        checkpoint = read_checkpoint(path, spec.trust_pickle) if path is not None else None
        recorded = (checkpoint.card if checkpoint else None) or exported
        arch = spec.arch or _recorded_architecture(recorded) or builders.recognise(checkpoint)
        built = _build(arch, checkpoint, (recorded.source.options if recorded else {}) | spec.options, names)
    if unused := spec.options.keys() - built.options.keys():
        raise FmxError(f"{arch} has no setting {some(sorted(unused))}")

    card = recorded or Card(labels=built.labels, aliases=built.aliases)
    if spec.labels is not None:
        card = replace(card, labels=read_labels(spec.labels), aliases={})
    known = asdict(card.preprocessing) if card.preprocessing else built.preprocessing
    if spec.labels is not None and not recorded and not builders.are_garments(card.labels):
        known = {**known, "garment": False}
    source = Source(
        architecture=user_code.without_folders(arch), options=built.options, sha256=sha256(path) if path else ""
    )
    card = replace(card, preprocessing=revised(known, spec.preprocessing), source=source)
    if not recorded:
        _report_assumptions(built, spec, card)
    return built.module.float().eval(), card


def _build(
    arch: str, checkpoint: Checkpoint | None, options: builders.Options, names: dict[str, Any] | None
) -> builders.Built:
    family, _, name = arch.partition(":")
    if checkpoint and checkpoint.module:
        return builders.own_module(checkpoint.module)
    if family == "torchvision":
        from fmx.models.zoo import from_torchvision

        return from_torchvision(name, checkpoint, options)
    if family == "timm":
        from fmx.models.zoo import from_timm

        return from_timm(name, checkpoint)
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


def _report_assumptions(built: builders.Built, spec: ModelSpec, card: Card) -> None:
    for name, value in built.options.items():
        if name != "width":
            log.info(f"{'using' if name in spec.options or built.pretrained else 'assumed'} {name} = {value}")
    if built.pretrained:
        log.info(f"preprocessing, from the weights' metadata: {card.preprocessing}")
        return
    log.info(f"assumed preprocessing, where no flag gave it: {card.preprocessing}")
    if spec.labels is None and card.labels:
        log.info(f"assumed labels (change them with --labels): {some(card.labels, 3)}")
