"""Export: trace, simplify, verify, and only then write."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from fmx.core.card import Card, Source, Target, Task
from fmx.core.errors import FmxError, first_line, some
from fmx.core.files import StrPath, claim, write_atomically
from fmx.core.progress import log
from fmx.data.class_matching import distinct_classes, label_finder
from fmx.data.data_folders import DataFolder
from fmx.data.labels import Labels, check_label_count, numbered, read_labels, whole_number
from fmx.data.recipes import Recipe, given_fields, revised
from fmx.export.tracing import exportable, trace
from fmx.export.verification import Verification, check
from fmx.graph.packing import pack
from fmx.graph.passes.runner import PassReport
from fmx.graph.simplification import PASSES, clean_up, run_passes
from fmx.models.architectures import Loaded, ModelSpec, load_model
from fmx.models.builders import own_module
from fmx.models.weights import weights_hash
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import DEFAULT_MODEL, ModelFile


@dataclass(frozen=True)
class Export:
    path: Path
    card: Card
    passes: list[PassReport]
    parity: Verification


def export_model(
    module: nn.Module,
    path: StrPath,
    *,
    preprocessing: Recipe | None = None,
    labels: Labels | None = None,
    task: Task = "single-label",
    input_shape: Sequence[int] | None = None,
    data: StrPath | None = None,
    target: Target = "cpu",
) -> Export:
    """Export a live module as in eval mode, leaving it untouched.

    Give `preprocessing` for a model that takes pictures, or else `input_shape`, whose first size is the batch.
    """
    if (preprocessing is None) == (input_shape is None):
        raise FmxError("give either preprocessing (for a classifier) or input_shape, such as (1, 3, 100, 100)")
    try:
        module = copy.deepcopy(module, _computed_tensors(module)).cpu().float().eval()
    except Exception as error:
        raise FmxError(f"cannot copy the module: {first_line(error)}") from error
    names, aliases = ((), {}) if labels is None else read_labels(labels)
    card = Card(
        labels=names,
        aliases=aliases,
        preprocessing=None if preprocessing is None else revised(own_module(module).known, preprocessing),
        task=task,
        source=Source(architecture=type(module).__name__, sha256=weights_hash(module)),
    )
    loaded = Loaded(module, card, frozenset(() if names else ["labels"]), frozenset(given_fields(preprocessing)))
    with claim(path):
        return _export(loaded, Path(path), data, target, tuple((input_shape or ())[1:]))


def _computed_tensors(module: nn.Module) -> dict[int, Tensor]:
    """Return stand-ins for the weights that pruning and weight_norm hooks compute, which `deepcopy` refuses."""
    found = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    return {id(tensor): tensor.detach().clone() for tensor in found if not tensor.is_leaf}


def export_checkpoint(
    checkpoint: StrPath | None = None,
    path: StrPath = DEFAULT_MODEL,
    spec: ModelSpec = ModelSpec(),
    *,
    data: StrPath | None = None,
    target: Target = "cpu",
) -> Export:
    """Export a checkpoint, or the pretrained weights of `spec.arch`, or else the last trained or the bundled one."""
    labels_file = spec.labels if isinstance(spec.labels, str | Path) else None
    with claim(path, inputs=[checkpoint, labels_file, (spec.arch or "").rpartition(":")[0]]):
        return _export(load_model(checkpoint, spec), Path(path), data, target)


def verify(
    checkpoint: StrPath | None = None,
    model: StrPath = DEFAULT_MODEL,
    spec: ModelSpec = ModelSpec(),
    *,
    data: StrPath | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Verification:
    """Compare a model file with PyTorch, and with the pictures' labels if they have any."""
    file = ModelFile.read(model)
    loaded = load_model(checkpoint, spec, file.card)
    if file.card and file.card.source.sha256 != loaded.card.source.sha256:
        log.info(f"{file.path} was exported from another file than {checkpoint or 'the default weights'}")
    card = file.card or loaded.card
    file = file.with_card(card)
    if card.approximate and data is None and not (card.preprocessing and card.preprocessing.garment):
        raise FmxError(f"{file.path} was cut down to imitate PyTorch on pictures like its own; pass some with --data")
    session = open_session(file, device, threads, exact=card.precision == "fp32")
    log.info(f"model {file.path} on {session.provider}")
    module, _ = exportable(loaded.module, file.input_shape, len(card.labels))
    folder = None if data is None else DataFolder(data, card.task == "multi-label")
    return check(Loaded(module, card), session, folder)


@torch.random.fork_rng(devices=[])
def _export(loaded: Loaded, path: Path, data: StrPath | None, target: Target, shape: tuple[int, ...] = ()) -> Export:
    if target not in PASSES:
        raise FmxError(f"unknown target {target!r}; choose {', '.join(get_args(Target))}")
    card = loaded.card
    shape = card.preprocessing.shape if card.preprocessing else shape
    folder = None if data is None else DataFolder(data, card.task == "multi-label")
    module, output = exportable(loaded.module, shape, len(card.labels))
    if sum(size > 1 for size in output.shape) <= 1 and card.preprocessing:
        card = _labelled(card, output.numel(), folder) if "labels" in loaded.assumed else card
    elif output.ndim > 1 and (card.labels or folder):
        raise FmxError(f"a classifier gives one score per class, not {tuple(output.shape)}; end it with a Flatten")
    if card.labels:
        check_label_count(card, output.numel())

    model, folded = clean_up(trace(module, shape)[0])
    passes = [folded, *run_passes(model, PASSES[target])]
    steps = ("export", *(report.name for report in passes if report.applied != 0))
    card = replace(card, target=target, steps=(*card.steps, *steps), activation=None)
    card = replace(card, activation=pack(model, card, path).activation)
    verified = check(loaded._replace(module=module, card=card), open_session(pack(model, card, path), "cpu"), folder)
    if not verified.passed:
        raise FmxError(f"verification failed, so {path} was not written: {verified}")
    measured = {"max_abs_error": verified.max_abs_error, "inputs": verified.images, "nodes": len(model.graph)}
    card = replace(card, measured=card.measured | {"export": measured})
    write_atomically(path, pack(model, card, path).content)
    return Export(path, card, passes, verified)


def _labelled(card: Card, scores: int, folder: DataFolder | None) -> Card:
    """Give labels to a model that states none: those usual for it, or the data's classes, or numbers."""
    count = 2 if scores == 1 and card.task == "single-label" else scores
    pictures = None if folder is None else folder.training() if folder.has_training else folder.for_scoring()
    classes = pictures.classes if pictures else ()
    find = label_finder(card)
    fits_usual = card.labels and all(find(name) or whole_number(name) is not None for name in classes)
    if len(classes) != count:
        classes = distinct_classes(classes)
    if len(classes) == count and not fits_usual:
        card = replace(card, labels=classes, aliases={})
    elif len(card.labels) != count:
        card = replace(card, labels=numbered(count), aliases={})
    log.info(f"assumed labels (change them with --labels): {some(card.labels, 12)}")
    return card
