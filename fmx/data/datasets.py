"""Pictures with their labels, to be split, batched and matched to a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fmx.core.card import Card, Preprocessing
from fmx.core.errors import FmxError, ImageError
from fmx.core.progress import log
from fmx.data import labels as label_files
from fmx.data.idx import IdxFile
from fmx.data.images import Picture
from fmx.data.preprocess import decode, prepare, to_tensor


@dataclass(frozen=True)
class Dataset:
    """A view of some pictures. Nothing is decoded until it is asked for."""

    pictures: Sequence[str] | IdxFile
    rows: np.ndarray  # which of the pictures are in this view
    targets: np.ndarray | None  # per row, an index into `classes`
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def picture(self, position: int) -> Picture:
        return self.pictures[int(self.rows[position])]

    def name(self, position: int) -> str:
        row = int(self.rows[position])
        return f"image {row}" if isinstance(self.pictures, IdxFile) else self.pictures[row]

    def select(self, positions: slice | np.ndarray) -> "Dataset":
        return replace(
            self, rows=self.rows[positions], targets=None if self.targets is None else self.targets[positions]
        )

    def shuffled(self, seed: int = 0) -> "Dataset":
        return self.select(np.random.default_rng(seed).permutation(len(self)))

    def tensor(self, recipe: Preprocessing) -> np.ndarray:
        """Return the whole view as one batch."""
        pixels = []
        for position in range(len(self)):
            try:
                pixels.append(prepare(self.picture(position), recipe).pixels)
            except ImageError as error:
                raise FmxError(f"{self.name(position)}: {error}") from error
        return to_tensor(pixels, recipe)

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

    def matched_to(self, card: Card) -> "Dataset":
        """Return the same pictures, with targets that index the model's labels."""
        if self.targets is None:
            return self
        names = self.classes
        if isinstance(self.pictures, IdxFile):
            # Bare numbers fit any model with enough classes, so a full-sized set must have just as many.
            if len(names) != len(card.labels) and len(self.pictures) >= 20 * len(names):
                raise FmxError(f"the data has {len(names)} classes, but the model has {len(card.labels)}")
            if card.labels == label_files.numbered(len(card.labels)) or names == label_files.FASHION_MNIST:
                names = _names_or_numbers(names, card)
        indices = np.array(label_files.match_classes(names, card))
        return replace(self, targets=indices[self.targets], classes=card.labels)


def _names_or_numbers(names: tuple[str, ...], card: Card) -> tuple[str, ...]:
    """IDX files hold numbers: a model may spell their names its own way, but not in another order."""
    known = {label_files.simplified(label) for label in card.labels}
    if all(label_files.simplified(name) in known for name in names):
        return names
    agree = sum(
        label_files.simplified(a) == label_files.simplified(b) for a, b in zip(names, card.labels, strict=False)
    )
    by_number = card.labels == label_files.numbered(len(card.labels)) or 2 * agree >= len(names)
    return label_files.numbered(len(names)) if by_number else names
