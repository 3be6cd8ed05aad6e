"""One training run, from a data folder to a checkpoint that describes itself."""

import hashlib
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from fmx.core.card import Card
from fmx.core.errors import FmxError, first_line, some
from fmx.core.files import ARTIFACTS, StrPath, cache_folder, claim
from fmx.core.machine import usable_cpus
from fmx.core.progress import log, progress_bar
from fmx.data.class_matching import distinct_classes
from fmx.data.data_folders import DataFolder
from fmx.data.datasets import Dataset
from fmx.data.duplicates import fingerprints
from fmx.data.labels import Labels, read_labels
from fmx.data.validation import with_validation
from fmx.models.checkpoints import DEFAULT_CHECKPOINT, write_checkpoint
from fmx.training.curves import draw_curves
from fmx.training.host import borrowed_torch, torch_device
from fmx.training.settings import TrainSettings, settled
from fmx.training.starts import Start, from_pretrained, from_scratch
from fmx.training.trainer import Epoch, Teacher, Trainer

_SAVE_EVERY_SECONDS = 60


@dataclass(frozen=True)
class TrainResult:
    checkpoint: Path
    curves: Path
    card: Card
    history: list[Epoch]


def train(
    data: StrPath | None = None,
    output: StrPath | None = None,
    settings: TrainSettings = TrainSettings(),
    labels: Labels | None = None,
) -> TrainResult:
    """Train a classifier on `data`, or on Fashion-MNIST. Calling again after a kill resumes the run."""
    folder = DataFolder(data or _download_fashion_mnist())
    dataset = folder.training().readable()
    names, aliases = (distinct_classes(dataset.classes), {}) if labels is None else read_labels(labels)
    if dataset.targets is None or len(names) < 2:
        raise FmxError("training needs labelled pictures of at least two classes: class folders, labels.csv or IDX")
    card = Card(labels=names, aliases=aliases)
    dataset = dataset.matched_to(card)
    assert dataset.targets is not None
    if unused := [names[index] for index in np.setdiff1d(range(len(names)), dataset.targets)]:
        raise FmxError(f"{dataset.origin} has no readable picture of {some(unused)}; each class needs some")
    log.info(f"{len(names)} classes in {dataset.origin}: {some(names, 30)}")
    chosen = settled(settings, dataset)
    is_default = settings.arch is None and chosen.is_fine_tuning
    name = str(chosen.arch).rpartition(":")[2].partition(".")[0]
    path = Path(output or (DEFAULT_CHECKPOINT if is_default else ARTIFACTS / f"{name}.pth"))
    return fit_network(*with_validation(dataset, folder, card, settings.seed), card, path, chosen)


def fit_network(
    training: Dataset,
    validation: Dataset,
    card: Card,
    output: Path,
    settings: TrainSettings,
    teacher: Teacher | None = None,
) -> TrainResult:
    """Train a network for the card's labels, with `settled` settings."""
    outputs = claim(output, output.with_suffix(".curves.png"), inputs=[settings.pretrained])
    with outputs, borrowed_torch(settings.threads or usable_cpus()):
        return _fit(training, validation, card, output, settings, teacher)


def _fit(
    training: Dataset, validation: Dataset, card: Card, output: Path, settings: TrainSettings, teacher: Teacher | None
) -> TrainResult:
    device = torch_device(settings.device)
    if settings.is_fine_tuning:
        start = from_pretrained(card, settings, device, len(training))
        training, validation = training.remembering(), validation.remembering()
    else:
        start = from_scratch(card, settings, device)
    learner, card = start.learner, start.card
    assert card.preprocessing is not None
    trainer = Trainer(
        learner,
        card.preprocessing,
        training,
        epochs=start.epochs,
        seed=settings.seed,
        changes=start.changes,
        course=start.course,
        teacher=teacher,
        balance=True,
    )
    resume_path, curves = output.with_name(f"{output.name}.resume"), output.with_suffix(".curves.png")
    identity = _run_identity(training, start, settings)
    if resume_path.exists():
        _resume(trainer, resume_path, identity)
    log.info(f"training {settings.arch} on {device}: {len(training)} images, and {len(validation)} for validation")

    saved_at, shown = time.monotonic(), 0.0
    with progress_bar("Training", 1) as advance:
        for epoch in trainer.run(validation, start.minutes):
            advance(trainer.position.progress - shown)
            shown = trainer.position.progress
            if epoch or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                write_checkpoint(resume_path, learner.weights(), card, trainer=trainer.state(), identity=identity)
                saved_at = time.monotonic()
            if epoch:
                log.info(f"epoch {epoch.epoch:.3g}: loss {epoch.loss:.3f}, validation {epoch.validation_top1:.2%}")

    last = trainer.history[-1]
    measured = asdict(last) | {"seed": settings.seed, "validation_images": len(validation)}
    card = replace(card, steps=(*card.steps, "train"), measured=card.measured | {"train": measured})
    write_checkpoint(output, learner.weights(), card)
    draw_curves(trainer.history, curves)
    resume_path.unlink()
    return TrainResult(output, curves, card, trainer.history)


def _run_identity(dataset: Dataset, start: Start, settings: TrainSettings) -> str:
    """Hash what must stay the same for a run to be resumed. The device and the time budget may change."""
    targets = b"" if dataset.targets is None else dataset.targets.tobytes()
    facts = (start.card.to_json(), fingerprints(dataset), start.epochs, settings.seed, settings.flip, start.course)
    return hashlib.sha256(repr(facts).encode() + targets).hexdigest()


def _resume(trainer: Trainer, path: Path, identity: str) -> None:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise FmxError(f"{path} is damaged; delete it to start again") from error
    if saved.get("identity") != identity:
        raise FmxError(f"{path} is an unfinished run with other settings or data; delete it, or choose another -o")
    trainer.restore(saved["trainer"])
    log.info(f"resuming from {path} at {trainer.position.progress:.0%}")


def _download_fashion_mnist() -> Path:
    from torchvision.datasets import FashionMNIST

    folder = cache_folder("data")
    try:
        return Path(FashionMNIST(folder, download=True).raw_folder)
    except (RuntimeError, OSError) as error:
        raise FmxError(
            f"cannot download Fashion-MNIST ({first_line(error)}). Pass --data with a folder of its four IDX files; "
            "Debian's dataset-fashion-mnist package puts them in /usr/share/datasets/fashion-mnist"
        ) from error
