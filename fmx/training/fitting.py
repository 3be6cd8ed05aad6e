"""One training run, from a data folder to a checkpoint that describes itself."""

import hashlib
import time
from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from fmx.core.card import Card, Preprocessing, Source
from fmx.core.errors import FmxError, first_line, some
from fmx.core.files import ARTIFACTS, StrPath, cache_folder, claim
from fmx.core.machine import usable_cpus
from fmx.core.progress import log, progress_bar
from fmx.data.class_matching import are_garments, distinct_classes
from fmx.data.data_folders import open_dataset
from fmx.data.datasets import Dataset
from fmx.data.duplicates import fingerprints
from fmx.data.labels import Labels, read_labels
from fmx.models.checkpoints import write_checkpoint
from fmx.models.googlenet import GoogLeNet
from fmx.models.resnet import ResNet
from fmx.training.augment import augment
from fmx.training.curves import draw_curves
from fmx.training.host import borrowed_torch, torch_device
from fmx.training.learner import Build, GrowingLearner
from fmx.training.schedule import can_grow
from fmx.training.trainer import Epoch, Teacher, Trainer

_SAVE_EVERY_SECONDS = 60
_MAX_VALIDATION_IMAGES = 3000


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    arch: str = "googlenet"
    width: float = 1.0
    size: int | None = None  # 224 for googlenet, 32 for resnet
    channels: int | None = None  # 1 if the pictures are grey, else 3
    epochs: float = 20
    minutes: float | None = None
    seed: int = 0
    flip: bool = True
    grow: bool | None = None  # start small and narrow; by default on a CPU, from 112 pixels
    device: str = "auto"
    threads: int | None = None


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
    dataset = open_dataset(data or _download_fashion_mnist(), "train").readable()
    names, aliases = (distinct_classes(dataset.classes), {}) if labels is None else read_labels(labels)
    if dataset.targets is None or len(names) < 2:
        raise FmxError("training needs labelled pictures of at least two classes: class folders, labels.csv or IDX")
    dataset = dataset.matched_to(Card(labels=names, aliases=aliases))
    assert dataset.targets is not None
    if unused := [names[index] for index in np.setdiff1d(range(len(names)), dataset.targets)]:
        raise FmxError(f"{dataset.origin} has no readable picture of {some(unused)}; each class needs some")
    log.info(f"{len(names)} classes in {dataset.origin}: {some(names, 30)}")
    channels = settings.channels or _channels_of(dataset)
    size = settings.size or (224 if settings.arch == "googlenet" else 32)
    is_fashion = channels == 1 and are_garments(names)
    recipe = Preprocessing(channels=channels, size=(size, size), garment=is_fashion)
    card, path = Card(labels=names, aliases=aliases, preprocessing=recipe), output or ARTIFACTS / f"{settings.arch}.pth"
    return fit_network(*split_validation(dataset, settings.seed), card, Path(path), settings)


def split_validation(dataset: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Return the training and the validation images. Pictures with copies are all for training."""
    if len(dataset) < 4:
        raise FmxError(f"training needs at least 4 pictures, and there are {len(dataset)}")
    count = min(max(1, len(dataset) // 10), _MAX_VALIDATION_IMAGES)
    shuffled = dataset.shuffled(seed)
    hashes = fingerprints(shuffled)
    copies = Counter(hashes)
    has_copy = np.array([copies[each] > 1 for each in hashes])
    if has_copy.sum() > len(dataset) - count:
        log.warning("nearly every picture has duplicates, so validation meets pictures that were trained on")
    elif has_copy.any():
        log.info(f"{has_copy.sum()} pictures have duplicates, and are kept out of validation")
    shuffled = shuffled.select(np.argsort(has_copy, kind="stable"))
    return shuffled.select(slice(count, None)), shuffled.select(slice(count))


def fit_network(
    training: Dataset,
    validation: Dataset,
    card: Card,
    output: Path,
    settings: TrainSettings,
    teacher: Teacher | None = None,
) -> TrainResult:
    """Train a network for the card's labels and preprocessing."""
    with claim(output, output.with_suffix(".curves.png")), borrowed_torch(settings.threads or usable_cpus()):
        return _fit(training, validation, card, output, settings, teacher)


def _fit(
    training: Dataset, validation: Dataset, card: Card, output: Path, settings: TrainSettings, teacher: Teacher | None
) -> TrainResult:
    recipe = card.preprocessing
    assert recipe is not None
    build, source = _architecture(recipe.channels, len(card.labels), settings)
    card, device = replace(card, source=source), torch_device(settings.device)
    grow = device.type == "cpu" and can_grow(min(recipe.size)) if settings.grow is None else settings.grow
    learner, changes = GrowingLearner(build, settings.seed, device), partial(augment, flip=settings.flip)
    trainer = Trainer(
        learner,
        recipe,
        training,
        epochs=settings.epochs,
        seed=settings.seed,
        changes=changes,
        grow=grow,
        teacher=teacher,
    )
    resume_path, curves = output.with_name(f"{output.name}.resume"), output.with_suffix(".curves.png")
    identity = _run_identity(training, card, settings, grow)
    if resume_path.exists():
        _resume(trainer, resume_path, identity)
    log.info(f"training {settings.arch} on {device}: {len(training)} images, and {len(validation)} for validation")

    saved_at, shown = time.monotonic(), 0.0
    with progress_bar("Training", 1) as advance:
        for epoch in trainer.run(validation, settings.minutes):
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


def _architecture(channels: int, classes: int, settings: TrainSettings) -> tuple[Build, Source]:
    """Return what builds the network at a share of its width, and how the card names it."""
    if settings.arch == "googlenet":
        padding = 3 if channels == 1 else 1
        source = Source(architecture="googlenet", options={"width": settings.width, "padding": padding})
        return lambda share: GoogLeNet(channels, classes, share * settings.width, padding), source
    if settings.arch == "resnet":
        source = Source(architecture="resnet", options={"width": settings.width})
        return lambda share: ResNet(channels, classes, share * settings.width), source
    raise FmxError(f"fmx trains googlenet and resnet, not {settings.arch!r}")


def _run_identity(dataset: Dataset, card: Card, settings: TrainSettings, grow: bool) -> str:
    """Hash what must stay the same for a run to be resumed. The device and the time budget may change."""
    targets = b"" if dataset.targets is None else dataset.targets.tobytes()
    facts = (card.to_json(), fingerprints(dataset), settings.epochs, settings.seed, settings.flip, grow)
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


def _channels_of(dataset: Dataset) -> int:
    thumbnails = dataset.shuffled().select(slice(64)).tensor(Preprocessing(channels=3, size=(16, 16)))
    return 1 if (thumbnails == thumbnails[:, :1]).all() else 3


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
