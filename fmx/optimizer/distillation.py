"""Distillation: train a small network on a model's outputs, then export and optimize it."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.core.files import ARTIFACTS, StrPath, check_writable, claim
from fmx.core.progress import progress_bar
from fmx.data.data_folders import DataFolder
from fmx.data.datasets import Dataset
from fmx.data.validation import with_validation
from fmx.export.exporter import export_checkpoint
from fmx.optimizer.pictures import MIN_IMAGES
from fmx.optimizer.search import optimize
from fmx.runtime.classifier import Classifier
from fmx.runtime.engines.session import random_batch
from fmx.runtime.timing import take_turns
from fmx.training.fitting import fit_network
from fmx.training.settings import TrainSettings, settled

DEFAULT_STUDENT = ARTIFACTS / "student.onnx"

_KEPT_CLASSES = 32
_WIDTH, _SIDE = 0.5, 56  # of a student that starts from nothing


@dataclass(frozen=True)
class Standing:
    model: str
    top1: float | None  # on the validation pictures; None without labels
    agreement: float  # with the teacher
    p50_ms: float
    size_bytes: int


@dataclass(frozen=True)
class Distillation:
    path: Path
    checkpoint: Path
    images: int
    teacher: Standing
    student: Standing


class _Teacher:
    """Runs the teacher once on each picture, when the student first meets it, and keeps its likeliest classes."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._likeliest: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # classes, and their probabilities

    def __call__(self, batch: Dataset, _: np.ndarray | None = None) -> np.ndarray:
        classifier, classes = self._classifier, len(self._classifier.labels)
        names = np.array([f"{batch.origin} {row}" for row in batch.rows])
        is_new = np.array([name not in self._likeliest for name in names])
        unseen = batch.select(is_new)
        if len(unseen):
            logits = classifier.scoring.logits(classifier.logits(unseen.tensor(classifier.preprocessing)))
            for name, sure in zip(names[is_new], classifier.scoring.probabilities(logits), strict=True):
                kept = np.argsort(-sure)[:_KEPT_CLASSES].astype(np.int32)
                self._likeliest[name] = kept, sure[kept]
        taught = np.empty((len(batch), classes), np.float32)
        for slot, name in zip(taught, names, strict=True):
            kept, sure = self._likeliest[name]
            slot[:] = (1 - sure.sum()) / max(1, classes - len(kept))
            slot[kept] = sure
        return np.log(taught.clip(1e-30))


def distill(
    data: StrPath,
    teacher: StrPath | None = None,
    output: StrPath = DEFAULT_STUDENT,
    settings: TrainSettings = TrainSettings(),
    max_drop: float = 0.5,
) -> Distillation:
    """Write the optimized student to `output`, with its checkpoint and FP32 export beside it."""
    classifier = Classifier(teacher, settings.device, settings.threads)
    path = Path(output)
    checkpoint, exported = path.with_suffix(".distilled.pth"), path.with_suffix(".distilled.onnx")
    for each in (path, checkpoint, exported):
        check_writable(each, classifier.model.path)
    if classifier.scoring.is_multi_label:
        raise FmxError("distill trains single-label students only; fmx optimize takes a multi-label model")
    folder = DataFolder(data)
    dataset = folder.training().matched_to(classifier.card, classifier.answers).readable()
    training, validation = with_validation(dataset, folder, classifier.card, settings.seed)
    if len(training) < MIN_IMAGES:
        raise FmxError(f"distill needs at least {MIN_IMAGES} pictures to train on, and the data leaves {len(training)}")
    settings, recipe = settled(settings, training), None
    if not settings.is_fine_tuning:
        height, width = classifier.preprocessing.size
        scale = (settings.size or min(_SIDE, height, width)) / min(height, width)
        recipe = replace(classifier.preprocessing, size=(round(height * scale), round(width * scale)), layout="nchw")
        settings = dataclasses.replace(settings, width=settings.width or _WIDTH)
    card = Card(
        labels=classifier.labels,
        aliases=classifier.card.aliases,
        preprocessing=recipe,
        steps=("distill",),
        measured={"distill": {"teacher_sha256": classifier.model.sha256}},
    )
    oracle = _Teacher(classifier)
    with claim(path.with_suffix(".distilled")):  # each step claims its own file only when its turn comes
        fit_network(training, validation, card, checkpoint, settings, oracle)
        export_checkpoint(checkpoint, exported)
        optimize(exported, training, path, max_drop=max_drop, one_stage=True, threads=settings.threads)
    return _compare(classifier, oracle, path, checkpoint, validation)


def _compare(teacher: Classifier, oracle: _Teacher, path: Path, checkpoint: Path, validation: Dataset) -> Distillation:
    student = Classifier(path, threads=teacher.session.threads)
    taught = np.concatenate([oracle(batch).argmax(1) for batch in validation.batches(32)])
    with progress_bar("Timing", 1) as advance:
        runs = {each: partial(each.logits, random_batch(each.model, 1)) for each in (teacher, student)}
        timings = take_turns(runs, 1.0, advance)
    standings = []
    for each, answers in ((teacher, taught), (student, student.answers(validation))):
        standing = Standing(
            model=str(each.model.path),
            top1=None if validation.targets is None else float(np.mean(answers == validation.targets)),
            agreement=float(np.mean(answers == taught)),
            p50_ms=timings[each].p50_ms,
            size_bytes=len(each.model.content),
        )
        standings.append(standing)
    return Distillation(path, checkpoint, len(validation), *standings)
