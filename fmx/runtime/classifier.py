"""Pictures in, labels out."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple, cast

import msgspec
import numpy as np
from PIL import Image

from fmx.core.errors import FmxError, ImageError
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.data.images import Picture
from fmx.data.labels import Labels, check_label_count
from fmx.data.preprocess import prepare, to_tensor
from fmx.runtime.bulk_settings import plan_for
from fmx.runtime.card_overrides import Recipe, complete_card
from fmx.runtime.decoding_lock import Turnstile
from fmx.runtime.engines.session import open_device, open_file
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool


class Score(msgspec.Struct, frozen=True):
    index: int
    label: str
    confidence: float


class Prediction(Score, frozen=True):
    """The most likely class, and the `top` few in order."""

    top: list[Score]


class Outcome(NamedTuple):
    """What became of one picture in a stream: a prediction and the model's view of it, or an error."""

    picture: Picture
    prediction: Prediction | None = None
    pixels: np.ndarray | None = None
    error: str | None = None
    reframed: bool = False  # as a garment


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
    ) -> None:
        self.model = path if isinstance(path, ModelFile) else open_file(path, device, threads)
        self.card = complete_card(self.model, labels, preprocessing)
        assert self.card.preprocessing is not None
        self.labels, self.preprocessing = self.card.labels, self.card.preprocessing
        self.session = open_device(self.model, device, threads)
        self._turnstile = Turnstile()
        self.provider = self.session.provider
        log.info(f"model {self.model.path} on {self.provider}")

    @cached_property
    def pool(self) -> SessionPool:
        return SessionPool(self.session, plan_for(self.session))

    def predict(self, images: Picture | Iterable[Picture], top_k: int = 5) -> list[Prediction]:
        """Classify paths, encoded bytes, PIL images or uint8 arrays. One that cannot be read raises ImageError."""
        predictions = []
        for number, outcome in enumerate(self.stream(images, top_k)):
            if outcome.prediction is None:
                name = outcome.picture if isinstance(outcome.picture, str | os.PathLike) else f"picture {number}"
                raise ImageError(f"{name}: {outcome.error}")
            predictions.append(outcome.prediction)
        return predictions

    def stream(self, images: Picture | Iterable[Picture], top_k: int = 5) -> Iterator[Outcome]:
        """Yield an outcome for each picture, in order, while later ones are decoded and classified in parallel."""
        if top_k < 1:
            raise FmxError(f"top_k must be at least 1, not {top_k}")
        pictures = iter(cast(Iterable[Picture], [images] if _is_one_picture(images) else images))
        head = list(islice(pictures, 2))
        if len(head) < 2:  # all threads share the one picture
            yield from self._classify(self.session.run, top_k, head)
            return
        pool = self.pool
        head += islice(pictures, pool.workers * pool.plan.batch)
        size = min(pool.plan.batch, -(-len(head) // pool.workers))
        everything = chain(head, pictures)
        chunks = iter(lambda: list(islice(everything, size)), [])
        for outcomes in pool.map(partial(self._classify, pool.run, top_k), chunks):
            yield from outcomes

    def logits(self, batch: np.ndarray) -> np.ndarray:
        """Run the model on a preprocessed float32 NCHW batch."""
        return self.session.run(batch)

    def confidences(self, logits: np.ndarray) -> np.ndarray:
        return logits if _are_probabilities(logits) and self._ends_in_softmax else _softmax(logits)

    @cached_property
    def _ends_in_softmax(self) -> bool:
        """One row of logits can add up to 1 by chance, so ask the model about other inputs."""
        return _are_probabilities(self.logits(self.model.random_batch(2) * np.array([-4, 4]).reshape(2, 1, 1, 1)))

    def rank(self, logits: np.ndarray, top_k: int) -> list[Prediction]:
        check_label_count(self.labels, logits.shape[-1])
        if not np.isfinite(logits).all():
            raise FmxError(f"{self.model.path} gives NaN or infinite scores; its weights are broken")
        order = (-logits).argsort(axis=1, kind="stable")[:, :top_k]
        confidences = self.confidences(logits)[np.arange(len(order))[:, None], order]
        predictions = []
        for indices, values in zip(order.tolist(), confidences.tolist(), strict=True):
            top = [Score(index, self.labels[index], value) for index, value in zip(indices, values, strict=True)]
            predictions.append(Prediction(top[0].index, top[0].label, top[0].confidence, top))
        return predictions

    def _classify(
        self, run: Callable[[np.ndarray], np.ndarray], top_k: int, pictures: Sequence[Picture]
    ) -> list[Outcome]:
        outcomes = []
        with self._turnstile.passing(len(pictures)):
            for picture in pictures:
                try:
                    fitted = prepare(picture, self.preprocessing)
                    outcomes.append(Outcome(picture, pixels=fitted.pixels, reframed=fitted.reframed))
                except ImageError as error:
                    outcomes.append(Outcome(picture, error=str(error)))
        pixels = [outcome.pixels for outcome in outcomes if outcome.pixels is not None]
        predictions = iter(self.rank(run(to_tensor(pixels, self.preprocessing)), top_k) if pixels else ())
        return [each if each.pixels is None else each._replace(prediction=next(predictions)) for each in outcomes]


def probabilities(scores: np.ndarray) -> np.ndarray:
    """Apply softmax to many rows of scores, unless the model has done so itself."""
    return scores if _are_probabilities(scores) else _softmax(scores)


def _are_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.abs(scores.sum(axis=1) - 1).max() < 0.01)


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _is_one_picture(images: object) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim < 3 or (images.ndim == 3 and images.shape[2] in (1, 3, 4))
    return isinstance(images, str | os.PathLike | bytes | bytearray | io.IOBase | Image.Image) or not isinstance(
        images, Iterable
    )
