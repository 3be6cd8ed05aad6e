"""Accuracy on labelled pictures."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import progress_bar
from fmx.data.data_folders import open_dataset
from fmx.runtime.classifier import Classifier

_MISTAKES_KEPT = 24


@dataclass(frozen=True, order=True)
class Mistake:
    confidence: float
    name: str
    actual: str
    predicted: str
    pixels: np.ndarray = field(compare=False)


@dataclass(frozen=True)
class ClassResult:
    label: str
    count: int
    recall: float
    precision: float | None  # None if the class was never predicted


@dataclass(frozen=True)
class Evaluation:
    model: str
    labels: tuple[str, ...]
    count: int
    top1: float
    top5: float
    confusion: Counter[tuple[int, int]]  # (actual, predicted) -> pictures
    mistakes: list[Mistake]  # the most confident first
    errors: dict[str, str]  # pictures that could not be read; they are not counted

    @property
    def per_class(self) -> list[ClassResult]:
        actual: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (row, column), count in self.confusion.items():
            actual[row] += count
            predicted[column] += count
        return [
            ClassResult(
                self.labels[index],
                count,
                self.confusion[index, index] / count,
                self.confusion[index, index] / predicted[index] if predicted[index] else None,
            )
            for index, count in sorted(actual.items())
        ]

    @property
    def top1_interval(self) -> tuple[float, float]:
        return wilson_interval(self.top1, self.count)

    @property
    def top5_interval(self) -> tuple[float, float]:
        return wilson_interval(self.top5, self.count)


def evaluate(data: StrPath, model: Classifier | StrPath | None = None) -> Evaluation:
    """Score a model on the test split of `data`, or on all of it if it has no splits."""
    dataset = open_dataset(data, "test")
    classifier = model if isinstance(model, Classifier) else Classifier(model)
    dataset = dataset.matched_to(classifier.card)
    if dataset.targets is None:
        raise FmxError(f"{data} has no labels; use class folders, a labels.csv or IDX files")
    confusion: Counter[tuple[int, int]] = Counter()
    mistakes: list[Mistake] = []
    errors, in_top5 = {}, 0
    with progress_bar("Evaluating", len(dataset)) as advance:
        for position, outcome in enumerate(classifier.stream(map(dataset.picture, range(len(dataset))), top_k=5)):
            advance(1)
            actual, prediction = int(dataset.targets[position]), outcome.prediction
            if prediction is None or outcome.pixels is None:
                errors[dataset.name(position)] = str(outcome.error)
                continue
            confusion[actual, prediction.index] += 1
            in_top5 += any(score.index == actual for score in prediction.top)
            if prediction.index != actual:
                names = dataset.name(position), classifier.labels[actual], prediction.label
                keep = heapq.heappush if len(mistakes) < _MISTAKES_KEPT else heapq.heappushpop
                keep(mistakes, Mistake(prediction.confidence, *names, outcome.pixels))
    count = confusion.total()
    if not count:
        raise FmxError("no picture could be read; {}: {}".format(*next(iter(errors.items()))))
    right = sum(pictures for (actual, predicted), pictures in confusion.items() if actual == predicted)
    mistakes.sort(reverse=True)
    return Evaluation(
        str(classifier.model.path),
        classifier.labels,
        count,
        right / count,
        in_top5 / count,
        confusion,
        mistakes,
        errors,
    )


def wilson_interval(share: float, count: int, z: float = 1.96) -> tuple[float, float]:
    """Return the interval for a share of `count` trials: 95% by default."""
    centre = share + z * z / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    return max(0.0, (centre - margin) / (1 + z * z / count)), min(1.0, (centre + margin) / (1 + z * z / count))
