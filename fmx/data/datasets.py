"""Pictures with their labels, to be split, batched and matched to a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fmx.core.card import Card, Preprocessing
from fmx.core.errors import FmxError, ImageError
from fmx.core.progress import log
from fmx.core.statistics import is_clearly_more
from fmx.data.class_matching import class_readings, label_finder, only_reading, simplified, tag_indices
from fmx.data.idx import IdxFile
from fmx.data.labels import FASHION_MNIST, numbered, whole_number
from fmx.data.preprocess import decode, prepare, to_tensor

_REFEREED_PICTURES = 100
_REMEMBERED_BYTES = 450_000_000


@dataclass(frozen=True)
class Dataset:
    """A view of some pictures. Nothing is decoded until it is asked for."""

    pictures: list[str] | IdxFile
    rows: np.ndarray  # which of the pictures are in this view
    targets: np.ndarray | None  # per row: an index into `classes` or, for tags, a truth value for each class
    classes: tuple[str, ...]
    origin: str = "the data"  # for messages
    memory: dict[tuple[int, Preprocessing], np.ndarray] | None = None  # fitted pictures, shared by every view

    def __len__(self) -> int:
        return len(self.rows)

    def picture(self, position: int) -> str | np.ndarray:
        return self.pictures[int(self.rows[position])]

    def name(self, position: int) -> str:
        row = int(self.rows[position])
        return f"image {row}" if isinstance(self.pictures, IdxFile) else self.pictures[row]

    def select(self, positions: slice | np.ndarray) -> "Dataset":
        return replace(
            self, rows=self.rows[positions], targets=None if self.targets is None else self.targets[positions]
        )

    def joined(self, other: "Dataset") -> "Dataset":
        """Add another view of the same pictures."""
        targets = (
            None if self.targets is None or other.targets is None else np.concatenate([self.targets, other.targets])
        )
        return replace(self, rows=np.concatenate([self.rows, other.rows]), targets=targets)

    def shuffled(self, seed: int = 0) -> "Dataset":
        return self.select(np.random.default_rng(seed).permutation(len(self)))

    def remembering(self) -> "Dataset":
        """Return the same pictures, for work that reads them many times: as many as fit are decoded only once."""
        return replace(self, memory={})

    def pixels(self, position: int, recipe: Preprocessing) -> np.ndarray:
        key, memory = (int(self.rows[position]), recipe), self.memory
        if memory is not None and key in memory:
            return memory[key]
        try:
            pixels = prepare(self.picture(position), recipe).pixels
        except ImageError as error:
            raise FmxError(f"{self.name(position)}: {error}") from error
        if memory is not None and len(memory) * pixels.nbytes < _REMEMBERED_BYTES:
            memory[key] = pixels
        return pixels

    def tensor(self, recipe: Preprocessing) -> np.ndarray:
        """Return the whole view as one batch."""
        return to_tensor([self.pixels(position, recipe) for position in range(len(self))], recipe)

    def readable(self) -> "Dataset":
        """Leave out the pictures that cannot be read, which would otherwise end a long run midway."""
        if isinstance(self.pictures, IdxFile):
            return self

        def check(position: int) -> bool:
            try:
                decode(self.picture(position), Preprocessing(channels=1, size=(1, 1)))
            except ImageError as error:
                log.warning(f"leaving out {self.name(position)}: {error}")
                return False
            return True

        return self.select(np.array([check(position) for position in range(len(self))], bool))

    def batches(self, size: int) -> "list[Dataset]":
        return [self.select(slice(start, start + size)) for start in range(0, len(self), size)]

    def matched_to(self, card: Card, answers: "Callable[[Dataset], np.ndarray] | None" = None) -> "Dataset":
        """Return the same pictures, with targets in the model's terms.

        Class numbers can fit the model whether they count from 0 or from 1. Its `answers` may then settle which.
        """
        if self.targets is None:
            return self
        names = self._idx_names(card) if isinstance(self.pictures, IdxFile) else self.classes
        if card.task == "multi-label":
            return replace(self, targets=_as_tags(self.targets, tag_indices(names, card), card), classes=card.labels)
        present, targets = np.unique(self.targets, return_inverse=True)  # a table may have a column that marks nothing
        if (
            not all(map(label_finder(card), names))
            and not isinstance(self.pictures, IdxFile)
            and len(present) < len(names)
        ):
            return replace(self, targets=targets, classes=tuple(names[n] for n in present)).matched_to(card, answers)
        readings = [list(range(len(names)))] if names == card.labels else class_readings(names, card)
        if len(readings) > 1 and answers:
            readings = self._borne_out(readings, answers)
        return replace(self, targets=np.array(only_reading(names, readings, card))[self.targets], classes=card.labels)

    def _borne_out(self, readings: list[list[int]], answers: "Callable[[Dataset], np.ndarray]") -> list[list[int]]:
        sample = self.shuffled().select(slice(_REFEREED_PICTURES)).readable()
        given = answers(sample) if len(sample) else np.empty(0)
        right = [int((np.array(reading)[sample.targets] == given).sum()) for reading in readings]
        start = int(np.argmax(right))
        if not is_clearly_more(right[start], right[1 - start], z=2):
            return readings
        log.info(f"the class numbers of {self.origin} count from {start}, as the model's answers show")
        return [readings[start]]

    def _idx_names(self, card: Card) -> tuple[str, ...]:
        """IDX files hold numbers: a model may spell their names its own way, but not in another order."""
        names, find = self.classes, label_finder(card)
        # Bare numbers fit any model with enough classes, so a full-sized set must have just as many.
        if len(names) != len(card.labels) and len(self.pictures) >= 20 * len(names):
            raise FmxError(f"the data has {len(names)} classes, but the model has {len(card.labels)}")
        if all(map(find, names)) or all(whole_number(name) is not None for name in names):
            return names
        same = sum(simplified(ours) == simplified(theirs) for ours, theirs in zip(names, card.labels, strict=False))
        is_respelt = names == FASHION_MNIST and 2 * same >= len(names)
        return card.labels[: len(names)] if is_respelt or card.labels == numbered(len(card.labels)) else names


def _as_tags(targets: np.ndarray, tags_by_class: list[list[int]], card: Card) -> np.ndarray:
    tags = np.zeros((len(targets), len(card.labels)), bool)
    for number, indices in enumerate(tags_by_class):
        has_class = targets == number if targets.ndim == 1 else targets[:, number]
        tags[np.ix_(has_class, np.array(indices, int))] = True
    return tags
