"""Pictures in, labels out."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from fmx.core.card import Order, Task
from fmx.core.errors import FmxError, ImageError, ModelError
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.data.images import Picture
from fmx.data.labels import Labels, check_label_count
from fmx.data.picture_streams import Taken, in_batches, in_runs, take_pictures
from fmx.data.preprocess import Fitted, prepare, to_tensor
from fmx.data.recipes import Recipe
from fmx.runtime.bulk_settings import plan_for
from fmx.runtime.decoding_lock import DecodingLock
from fmx.runtime.describing import described
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.scoring import Scoring

if TYPE_CHECKING:
    from fmx.data.datasets import Dataset

Run = Callable[[np.ndarray], np.ndarray]


class Score(msgspec.Struct, frozen=True):
    index: int
    label: str
    confidence: float


class Prediction(Score, frozen=True, omit_defaults=True):
    """The most likely class, and the `top` few in order."""

    top: list[Score]
    tags: list[str] | None = None  # from a multi-label model: every label that is more likely than not
    unknown: bool | None = None  # from a calibrated model: whether the picture is unlike those that it knows


class Outcome(NamedTuple):
    """What became of one picture in a stream: a prediction and the model's view of it, or an error."""

    picture: Picture
    prediction: Prediction | None = None
    pixels: np.ndarray | None = None
    error: str | None = None
    reframed: bool = False  # as a garment
    frame: int | None = None  # of a video, from 0
    seconds: float | None = None


class Classifier:
    """Runs a model file with the labels and preprocessing of its card. Safe to call from several threads."""

    def __init__(
        self,
        path: StrPath | ModelFile | None = None,
        device: str = "auto",
        threads: int | None = None,
        *,
        labels: Labels | None = None,
        preprocessing: Recipe | None = None,
        task: Task | None = None,
    ) -> None:
        self.flags: dict[str, Any] = {"labels": labels, "preprocessing": preprocessing, "task": task}
        self.model = described(path if isinstance(path, ModelFile) else ModelFile.read(path), **self.flags)
        assert self.model.card is not None and self.model.card.preprocessing is not None
        self.card, self.labels, self.preprocessing = (
            self.model.card,
            self.model.card.labels,
            self.model.card.preprocessing,
        )
        self.scoring = Scoring.of(self.model)
        self.session = open_session(self.model, device, threads)
        self.provider = self.session.provider
        self._lock = DecodingLock()
        log.info(f"model {self.model.path} on {self.provider}")

    @cached_property
    def pool(self) -> SessionPool:
        return SessionPool(self.session, plan_for(self.session))

    def predict(self, images: Picture | Iterable[Picture], top_k: int = 5, order: Order = "rgb") -> list[Prediction]:
        """Classify paths, encoded bytes, PIL images or uint8 arrays. One that cannot be read raises ImageError.

        `order` is that of the channels of arrays: "bgr" for OpenCV's.
        """
        predictions = []
        for number, outcome in enumerate(self.stream(images, top_k, order)):
            if outcome.prediction is None:
                name = outcome.picture if isinstance(outcome.picture, str | os.PathLike) else f"picture {number}"
                raise ImageError(f"{name}: {outcome.error}")
            predictions.append(outcome.prediction)
        return predictions

    def stream(
        self, images: Picture | Iterable[Picture], top_k: int = 5, order: Order = "rgb"
    ) -> Generator[Outcome, None, None]:
        """Yield an outcome for each picture, in order. A live iterator gets each answer before its next picture."""
        return self.outcomes(take_pictures(images, self.preprocessing.channels, order), top_k)

    def outcomes(self, pictures: Iterator[Taken], top_k: int) -> Generator[Outcome, None, None]:
        """Pictures that are not urgent are decoded and classified in parallel."""
        if top_k < 1:
            raise FmxError(f"top_k must be at least 1, not {top_k}")
        for run in in_runs(pictures):
            head = list(islice(run, 2))
            if len(head) < 2:  # all threads share the one picture
                yield from self._classify(self.session.run_all, top_k, head)
                continue
            pool = self.pool
            batches = in_batches(chain(head, run), pool.plan.batch, pool.workers)
            for outcomes in pool.map(partial(self._classify, pool.run_all, top_k), batches):
                yield from outcomes

    def logits(self, batch: np.ndarray) -> np.ndarray:
        """Run the model on a preprocessed batch, and return its outputs as they are."""
        return self.session.run(batch)

    def answers(self, pictures: "Dataset") -> np.ndarray:
        return self.scoring.answers(self.scoring.logits(self.pool.outputs(pictures)))

    def judge(self, pictures: Sequence[Fitted], run: Run, top_k: int) -> list[Prediction]:
        """`run` is a session's `run_all`."""
        outputs = run(to_tensor([each.pixels for each in pictures], self.preprocessing))
        unknown = [None] * len(pictures)
        if self.model.unknown:
            outputs, unknown = outputs[:, :-1], ((outputs[:, -1] > 0) | [each.is_scene for each in pictures]).tolist()
        check_label_count(self.card, outputs.shape[-1])
        if not np.isfinite(outputs).all():
            raise ModelError(self.model.path, "gives NaN or infinite scores; its weights are broken")
        logits, confidences = self.scoring.logits(outputs), self.scoring.confidences(outputs)
        order = (-logits).argsort(axis=1, kind="stable")[:, :top_k]
        best = confidences[np.arange(len(order))[:, None], order]
        predictions = []
        for row, (indices, values) in enumerate(zip(order.tolist(), best.tolist(), strict=True)):
            top = [Score(index, self.labels[index], value) for index, value in zip(indices, values, strict=True)]
            tags = self._tags(logits[row]) if self.scoring.is_multi_label else None
            predictions.append(Prediction(top[0].index, top[0].label, top[0].confidence, top, tags, unknown[row]))
        return predictions

    def _tags(self, logits: np.ndarray) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(self.scoring.answers(logits))]

    def _classify(self, run: Run, top_k: int, batch: Sequence[Taken]) -> list[Outcome]:
        prepared: list[Fitted | str] = []
        with self._lock.decoding(len(batch)):
            for taken in batch:
                try:
                    prepared.append(prepare(taken.content, self.preprocessing))
                except ImageError as error:
                    prepared.append(str(error))
        readable = [each for each in prepared if isinstance(each, Fitted)]
        predictions = iter(self.judge(readable, run, top_k) if readable else ())
        return [
            Outcome(taken.source, error=each)
            if isinstance(each, str)
            else Outcome(taken.source, next(predictions), each.pixels, reframed=each.reframed)
            for taken, each in zip(batch, prepared, strict=True)
        ]
