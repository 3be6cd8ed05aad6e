"""Export: trace, simplify, verify, and only then write."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from torch import Tensor, nn

from fmx.core.card import Card, Source, Target
from fmx.core.errors import FmxError, first_line
from fmx.core.files import StrPath, check_writable, write_atomically
from fmx.core.progress import log
from fmx.data.data_folders import open_dataset
from fmx.data.datasets import Dataset
from fmx.data.labels import Labels, check_label_count, numbered, read_labels
from fmx.export.parity import Parity, compare
from fmx.export.tracing import check_exportable, trace
from fmx.graph.packing import pack
from fmx.graph.passes.runner import PassReport
from fmx.graph.simplification import PASSES, clean_up, run_passes
from fmx.models.architectures import ModelSpec, load_model
from fmx.models.builders import own_module
from fmx.runtime.card_overrides import ONE_SCORE, Recipe, revised
from fmx.runtime.engines.session import Session, open_device
from fmx.runtime.evaluation import wilson_interval
from fmx.runtime.model_file import DEFAULT_MODEL, ModelFile


@dataclass(frozen=True)
class Export:
    path: Path
    card: Card
    passes: list[PassReport]
    parity: Parity


def export_model(
    module: nn.Module,
    path: StrPath,
    *,
    preprocessing: Recipe | None = None,
    labels: Labels | None = None,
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
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    card = Card(
        labels=() if labels is None else read_labels(labels),
        preprocessing=None if preprocessing is None else revised(own_module(module).preprocessing, preprocessing),
        source=Source(architecture=type(module).__name__, sha256=digest.hexdigest()),
    )
    return _export(module, card, Path(path), data, target, tuple((input_shape or ())[1:]))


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
    """Export a checkpoint, pretrained weights named by `spec.arch`, or else the bundled GoogLeNet."""
    labels_file = spec.labels if isinstance(spec.labels, str | Path) else None
    check_writable(path, checkpoint, labels_file, (spec.arch or "").rpartition(":")[0])
    module, card = load_model(checkpoint, spec)
    return _export(module, card, Path(path), data, target)


def verify(
    checkpoint: StrPath | None = None,
    model: StrPath = DEFAULT_MODEL,
    spec: ModelSpec = ModelSpec(),
    *,
    data: StrPath | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Parity:
    """Compare a model file with PyTorch."""
    file = ModelFile(model)
    session = open_device(file, device, threads, exact=not file.card or file.card.precision == "fp32")
    log.info(f"model {file.path} on {session.provider}")
    module, card = load_model(checkpoint, spec, file.card)
    if file.card and file.card.source.sha256 != card.source.sha256:
        log.info(f"{file.path} was exported from another file than {checkpoint or 'the default weights'}")
    file.card = file.card or card
    check_exportable(module, file.input_shape)
    return compare(module, session, None if data is None else open_dataset(data, "test"))


def _export(
    module: nn.Module, card: Card, path: Path, data: StrPath | None, target: Target, shape: tuple[int, ...] = ()
) -> Export:
    if target not in PASSES:
        raise FmxError(f"unknown target {target!r}; choose {', '.join(PASSES)}")
    check_writable(path)
    shape = card.preprocessing.shape if card.preprocessing else shape
    output = check_exportable(module, shape)
    if card.preprocessing and output.shape == (1,):
        raise FmxError(f"the model {ONE_SCORE}")
    if output.ndim > 1 and (card.labels or data is not None):
        raise FmxError(f"a classifier gives one score per class, not {tuple(output.shape)}; end it with a Flatten")
    if output.ndim == 1 and card.preprocessing and not card.labels:
        log.info("assumed labels (change them with --labels): the class numbers")
        card = replace(card, labels=numbered(len(output)))
    if card.labels:
        check_label_count(card.labels, output.numel())
    dataset = None if data is None else open_dataset(data, "test").matched_to(card)

    model, folded = clean_up(trace(module, shape)[0])
    passes = [folded, *run_passes(model, PASSES[target])]
    steps = ("export", *(report.name for report in passes if report.applied != 0))
    card = replace(card, target=target, steps=(*card.steps, *steps))
    parity = compare(module, Session(pack(model, card, path), "cpu"), dataset)
    if not parity.passed:
        raise FmxError(f"verification failed, so {path} was not written: {parity}")
    _check_accuracy(parity, card, dataset)
    measured = {"max_abs_error": parity.max_abs_error, "inputs": parity.images, "nodes": len(model.graph)}
    card = replace(card, measured=card.measured | {"export": measured})
    write_atomically(path, pack(model, card, path).content)
    return Export(path, card, passes, parity)


def _check_accuracy(parity: Parity, card: Card, dataset: Dataset | None) -> None:
    """PyTorch and ONNX can agree while both get the wrong input. Labels catch that."""
    if parity.accuracy is None:
        return
    log.info(f"top-1 is {parity.accuracy:.0%} on {parity.labelled} labelled pictures")
    if parity.labelled >= 20 and wilson_interval(parity.accuracy, parity.labelled)[0] <= 1 / len(card.labels):
        advice = "that is no better than chance; check the checkpoint, --labels, --mean, --std and --transform-input"
        if dataset is not None:
            raise FmxError(f"top-1 is {parity.accuracy:.0%} on the labelled pictures, and {advice}")
        log.warning(f"on Fashion-MNIST {advice}")
