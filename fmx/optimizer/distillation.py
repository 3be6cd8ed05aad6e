"""Distillation: train a small GoogLeNet on a model's outputs, then export and optimize it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.core.files import ARTIFACTS, StrPath, check_writable
from fmx.core.progress import progress_bar
from fmx.data.data_folders import open_dataset
from fmx.data.datasets import Dataset
from fmx.export.exporter import export_checkpoint
from fmx.optimizer.budget import measure_loss
from fmx.optimizer.search import optimize
from fmx.optimizer.trials import MIN_IMAGES
from fmx.runtime.classifier import Classifier
from fmx.runtime.timing import take_turns
from fmx.training.fitting import TrainSettings, fit_network, split_validation

STUDENT = TrainSettings(width=0.5, size=56)
DEFAULT_STUDENT = ARTIFACTS / "student.onnx"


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
    """Runs the teacher once on each picture, when the student first meets it."""

    def __init__(self, classifier: Classifier, pictures: int) -> None:
        self._classifier = classifier
        self._logits = np.full((pictures, len(classifier.labels)), np.nan, np.float32)

    def __call__(self, batch: Dataset) -> np.ndarray:
        unseen = batch.select(np.isnan(self._logits[batch.rows, 0]))
        if len(unseen):
            scores = self._classifier.logits(unseen.tensor(self._classifier.preprocessing))
            self._logits[unseen.rows] = np.log(self._classifier.confidences(scores).clip(1e-30))
        return self._logits[batch.rows]


def distill(
    data: StrPath,
    teacher: StrPath | None = None,
    output: StrPath = DEFAULT_STUDENT,
    settings: TrainSettings = STUDENT,
    max_drop: float = 0.5,
) -> Distillation:
    """Write the optimized student to `output`, with its checkpoint and FP32 export beside it."""
    classifier = Classifier(teacher, settings.device, settings.threads)
    path = Path(output)
    checkpoint, exported = path.with_suffix(".distilled.pth"), path.with_suffix(".distilled.onnx")
    for each in (path, checkpoint, exported):
        check_writable(each, classifier.model.path)
    dataset = open_dataset(data, "train").matched_to(classifier.card).readable()
    training, validation = split_validation(dataset, settings.seed)
    if len(training) < MIN_IMAGES:
        raise FmxError(f"distill needs at least {MIN_IMAGES} pictures to train on, and the data leaves {len(training)}")
    height, width = classifier.preprocessing.size
    scale = (settings.size or min(56, height, width)) / min(height, width)
    card = Card(
        labels=classifier.labels,
        aliases=classifier.card.aliases,
        preprocessing=replace(classifier.preprocessing, size=(round(height * scale), round(width * scale))),
        steps=("distill",),
        measured={"distill": {"teacher_sha256": classifier.model.sha256}},
    )
    oracle = _Teacher(classifier, len(dataset.pictures))
    fit_network(dataset, card, checkpoint, settings, oracle)
    export_checkpoint(checkpoint, exported)
    optimize(exported, training, path, max_drop=max_drop, threads=settings.threads)
    return _compare(classifier, oracle, path, checkpoint, validation)


def _compare(teacher: Classifier, oracle: _Teacher, path: Path, checkpoint: Path, validation: Dataset) -> Distillation:
    student = Classifier(path, threads=teacher.session.threads)
    batches = validation.batches(32)
    taught = np.concatenate([oracle(batch) for batch in batches])
    learned = np.concatenate([student.logits(batch.tensor(student.preprocessing)) for batch in batches])
    with progress_bar("Timing", 1) as advance:
        runs = {each: partial(each.logits, each.model.random_batch(1)) for each in (teacher, student)}
        timings = take_turns(runs, 1.0, advance)
    standings = []
    for each, logits in ((teacher, taught), (student, learned)):
        loss = measure_loss(taught, logits, validation.targets)
        top1 = None if loss.top1 is None else loss.top1 / 100
        standings.append(
            Standing(str(each.model.path), top1, 1 - loss.changed / 100, timings[each].p50_ms, len(each.model.content))
        )
    return Distillation(path, checkpoint, len(validation), *standings)
