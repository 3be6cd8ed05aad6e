"""Accuracy on labelled pictures."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import log, progress_bar
from fmx.core.statistics import calibration_error, paired_interval, wilson_interval
from fmx.data.data_folders import open_dataset
from fmx.data.duplicates import effective_count
from fmx.data.picture_streams import Taken
from fmx.runtime.classifier import Classifier, Prediction

_MISTAKES_KEPT = 24


class Answer(NamedTuple):
    """What a model said about one picture. Several tags are joined by commas."""

    name: str
    actual: str
    predicted: str
    confidence: float
    right: bool
    unknown: bool | None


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
    taken_for: str | None  # its commonest wrong answer


@dataclass(frozen=True)
class Evaluation:
    """For a multi-label model, `top1` is the share of pictures with every tag right, and there is no `top5`."""

    model: str
    data: str
    labels: tuple[str, ...]
    count: int
    effective_count: float  # as evidence: copies of one picture add none
    top1: float
    top5: float | None
    per_class: list[ClassResult]
    confusion: Counter[tuple[int, int]]  # (actual, predicted) -> pictures; empty for tags
    mistakes: list[Mistake]  # the most confident first
    answers: list[Answer] = field(repr=False)
    errors: dict[str, str]  # pictures that could not be read; they are not counted

    @property
    def top1_interval(self) -> tuple[float, float]:
        return wilson_interval(self.top1, self.effective_count)

    @property
    def top5_interval(self) -> tuple[float, float] | None:
        return None if self.top5 is None else wilson_interval(self.top5, self.effective_count)

    @property
    def headlines(self) -> list[tuple[str, float, tuple[float, float]]]:
        """Each overall score, with its name and its interval."""
        if self.top5 is None or self.top5_interval is None:
            return [("Every tag right", self.top1, self.top1_interval)]
        return [("Top-1", self.top1, self.top1_interval), ("Top-5", self.top5, self.top5_interval)]

    @property
    def worst_first(self) -> list[ClassResult]:
        return sorted(self.per_class, key=lambda each: (each.recall, -each.count))

    @property
    def confidences_and_rights(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([each.confidence for each in self.answers]), np.array([each.right for each in self.answers])

    @property
    def calibration_error(self) -> float | None:
        return None if self.top5 is None else calibration_error(*self.confidences_and_rights)

    @property
    def unknown(self) -> float | None:
        """The share of the pictures that a calibrated model marked."""
        return None if self.answers[0].unknown is None else sum(bool(a.unknown) for a in self.answers) / self.count


@dataclass(frozen=True)
class Comparison:
    """A model against a baseline, on the same pictures."""

    model: str
    baseline: str
    count: int
    won: int
    lost: int
    difference: float  # in top-1
    interval: tuple[float, float]  # 95%, paired

    def __str__(self) -> str:
        low, high = (100 * each for each in self.interval)
        verdict = "clearly better" if low > 0 else "clearly worse" if high < 0 else "no clear difference"
        return (
            f"{self.model} against {self.baseline}: {self.won} answers won and {self.lost} lost of {self.count}, "
            f"{100 * self.difference:+.2f} points (95% interval {low:+.2f} to {high:+.2f}); {verdict}"
        )


def compare(baseline: Evaluation, other: Evaluation) -> Comparison:
    """Say what `other` gains over `baseline`, on the pictures that both were scored on."""
    before = {each.name: each.right for each in baseline.answers}
    pairs = Counter((before[each.name], each.right) for each in other.answers if each.name in before)
    count, won, lost = pairs.total(), pairs[False, True], pairs[True, False]
    if not count:
        raise FmxError(f"{baseline.model} and {other.model} were scored on different pictures")
    worth = other.effective_count / other.count
    interval = paired_interval(won * worth, lost * worth, count * worth)
    return Comparison(other.model, baseline.model, count, won, lost, (won - lost) / count, interval)


class _Tally:
    def __init__(self, labels: tuple[str, ...]) -> None:
        self.labels, self.in_top5 = labels, 0
        self.actual, self.predicted, self.found, self.copies = (Counter[int]() for _ in range(4))
        self.confusion: Counter[tuple[int, int]] = Counter()
        self.mistakes: list[Mistake] = []
        self.answers: list[Answer] = []
        self._indices = {label: index for index, label in enumerate(labels)}

    def add(self, name: str, target: np.ndarray, prediction: Prediction, pixels: np.ndarray) -> None:
        if prediction.tags is None:
            actual, predicted = {int(target)}, {prediction.index}
            self.confusion[int(target), prediction.index] += 1
            self.in_top5 += any(score.index in actual for score in prediction.top)
        else:
            actual, predicted = set(np.flatnonzero(target).tolist()), {self._indices[tag] for tag in prediction.tags}
        for index in actual | predicted:
            self.actual[index] += index in actual
            self.predicted[index] += index in predicted
            self.found[index] += index in actual and index in predicted
        self.copies[hash(pixels.tobytes())] += 1
        names = self._names(actual), self._names(predicted)
        self.answers.append(Answer(name, *names, prediction.confidence, actual == predicted, prediction.unknown))
        if actual != predicted:
            keep = heapq.heappush if len(self.mistakes) < _MISTAKES_KEPT else heapq.heappushpop
            keep(self.mistakes, Mistake(prediction.confidence, name, *names, pixels))

    def per_class(self) -> list[ClassResult]:
        wrong_answers = defaultdict(list)
        for (actual, predicted), _ in self.confusion.most_common():
            if predicted != actual:
                wrong_answers[actual].append(self.labels[predicted])
        return [
            ClassResult(
                label=self.labels[index],
                count=count,
                recall=self.found[index] / count,
                precision=self.found[index] / self.predicted[index] if self.predicted[index] else None,
                taken_for=next(iter(wrong_answers[index]), None),
            )
            for index, count in sorted(self.actual.items())
            if count
        ]

    def _names(self, indices: set[int]) -> str:
        return ", ".join([self.labels[index] for index in sorted(indices)]) or "no tag"


def evaluate(data: StrPath, model: Classifier | StrPath | None = None) -> Evaluation:
    """Score a model on the test split of `data`, or on all of it if it has no splits."""
    classifier = model if isinstance(model, Classifier) else Classifier(model)
    is_multi_label = classifier.scoring.is_multi_label
    dataset = open_dataset(data, "test", is_multi_label).matched_to(classifier.card, classifier.answers)
    if dataset.targets is None:
        raise FmxError(f"{data} has no labels; use class folders, a labels.csv or IDX files")
    tally, errors = _Tally(classifier.labels), {}
    pictures = (Taken(each, each) for each in map(dataset.picture, range(len(dataset))))
    with progress_bar("Evaluating", len(dataset)) as advance:
        for position, outcome in enumerate(classifier.outcomes(pictures, top_k=5)):
            advance(1)
            if outcome.prediction is None or outcome.pixels is None:
                errors[dataset.name(position)] = str(outcome.error)
            else:
                tally.add(dataset.name(position), dataset.targets[position], outcome.prediction, outcome.pixels)
    count = tally.copies.total()
    if not count:
        raise FmxError("no picture could be read; {}: {}".format(*next(iter(errors.items()))))
    if len(tally.copies) < count:
        log.info(f"{count - len(tally.copies)} picture(s) are duplicates, and count once towards the intervals")
    return Evaluation(
        model=str(classifier.model.path),
        data=dataset.origin,
        labels=classifier.labels,
        count=count,
        effective_count=effective_count(tally.copies.values()),
        top1=sum(each.right for each in tally.answers) / count,
        top5=None if is_multi_label else tally.in_top5 / count,
        per_class=tally.per_class(),
        confusion=tally.confusion,
        mistakes=sorted(tally.mistakes, reverse=True),
        answers=tally.answers,
        errors=errors,
    )
