"""Dealing a search's pictures into sets: to calibrate, to choose, to confirm, and to score the result on once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fmx.core.card import Preprocessing
from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.data.data_folders import SAMPLE, DataFolder
from fmx.data.datasets import Dataset
from fmx.data.duplicates import distinct, without_copies_of
from fmx.optimizer.budget import images_to_confirm
from fmx.runtime.classifier import Classifier


class _Allowance(NamedTuple):
    """The arithmetic that a network may spend on a set of pictures. It bounds a search's time."""

    total_flops: float
    fewest: int
    most: int
    heavy_flops: float = math.inf  # past this, the work on its weights leaves ever less time for pictures

    def pictures(self, flops: int) -> int:
        return int(np.clip(self.total_flops / max(flops, flops**2 / self.heavy_flops, 1), self.fewest, self.most))


BATCH, MIN_IMAGES = 8, 32
_CALIBRATION = _Allowance(14e12, 256, 4096)
_CHOICE = _Allowance(3e12, 400, 2000, heavy_flops=4e9)
_CONFIRMATION = _Allowance(16e12, 2500, 20_000, heavy_flops=4e9)
_PRUNING = _Allowance(2.7e12, 256, 2048, heavy_flops=1.6e9)
_REFITTING = _Allowance(2e12, 512, 4096)
_PRUNING_PIXELS, _MOST_FOR_TRAINING = 38_000_000, 50_000
_TIMED = 512
_SHARES = {"with others to confirm on": (0.75, 0.25), "alone": (0.2, 0.2)}  # of the training pictures


@dataclass(frozen=True)
class Splits:
    calibration: Dataset
    choice: Dataset
    confirmation: Dataset
    spare: Dataset  # the training pictures that no set had room for
    is_held_out: bool  # whether the model never trained on the confirmation pictures
    test: Dataset | None = None

    @property
    def timing(self) -> Dataset:
        """How many pictures are close calls must be seen on ones that the model has not learned."""
        return self.confirmation.select(slice(_TIMED))

    @property
    def for_training(self) -> Dataset:
        spare = self.spare.select(slice(_MOST_FOR_TRAINING))
        for others in (self.choice, self.confirmation):
            spare = without_copies_of(others, spare)
        return self.calibration.joined(spare.readable())

    def for_refitting(self, flops: int) -> Dataset:
        """Return the first calibration pictures: the more of them, the further a network has been cut down."""
        return self.calibration.select(slice(_REFITTING.pictures(flops)))

    def for_pruning(self, flops: int, size: tuple[int, int]) -> int:
        """Return how many calibration pictures pruning has time for."""
        most = min(len(self.calibration), _PRUNING.pictures(flops), _PRUNING_PIXELS // math.prod(size))
        return most // BATCH * BATCH


@dataclass(frozen=True)
class Tensors(Sequence[np.ndarray]):
    """Whole batches, each made when it is read, since floats take four times the memory of pixels."""

    pictures: Dataset
    recipe: Preprocessing

    def __len__(self) -> int:
        return len(self.pictures) // BATCH

    def __getitem__(self, index: int | slice) -> Any:
        pictures = self.pictures.select(np.arange(len(self) * BATCH).reshape(-1, BATCH)[index].ravel())
        return Tensors(pictures, self.recipe) if isinstance(index, slice) else pictures.tensor(self.recipe)


def gather_pictures(
    data: StrPath | Dataset | None,
    confirm_data: StrPath | Dataset | None,
    original: Classifier,
    flops: int,
    budget: float,
) -> Splits:
    is_multi_label = original.scoring.is_multi_label
    if data is None:
        if not original.preprocessing.garment:
            raise FmxError("optimize needs pictures like those that the model will see; pass --data")
        log.warning("no --data, so using the small bundled Fashion-MNIST sample")
    if isinstance(data, Dataset):
        training, held_out, test = data, None, None
    else:
        folder = DataFolder(data or SAMPLE, is_multi_label)
        training, held_out, test = folder.training(), folder.held_out("val"), folder.held_out("test")
    if isinstance(confirm_data, Dataset):
        held_out = confirm_data
    elif confirm_data is not None:
        others = DataFolder(confirm_data, is_multi_label)
        held_out = without_copies_of(training, others.held_out("val") or others.training())
        test = test and without_copies_of(held_out, test)
        if not held_out:
            raise FmxError(f"every picture of {confirm_data} is a training one; --confirm-data needs others")
    elif held_out is not None and len(held_out) < min(images_to_confirm(budget), len(training) // 2):
        log.info(f"the {len(held_out)} pictures of {held_out.origin} are too few to confirm {budget:g} points")
        held_out = None

    def matched(pictures: Dataset) -> Dataset:
        return pictures.matched_to(original.card, original.answers).remembering()

    test = matched(test).readable() if test and test.targets is not None else None
    return split_images(matched(training), matched(held_out) if held_out else None, flops, budget, test)


def split_images(
    training: Dataset, held_out: Dataset | None, flops: int, budget: float, test: Dataset | None = None
) -> Splits:
    most_confirmation = max(_CONFIRMATION.pictures(flops), 2 * images_to_confirm(budget))
    shares = _SHARES["with others to confirm on" if held_out else "alone"]
    calibrate, choose = (
        min(len(training) * share, cap.pictures(flops))
        for share, cap in zip(shares, (_CALIBRATION, _CHOICE), strict=True)
    )
    drawn = training.shuffled().select(slice(math.ceil(calibrate + choose) + (0 if held_out else most_confirmation)))
    used = distinct(drawn).readable()
    if len(used) < MIN_IMAGES:
        raise FmxError(f"optimize needs at least {MIN_IMAGES} different pictures, and the data has {len(used)}")
    usable = len(used) / len(drawn)
    first = max(1, round(usable * calibrate / BATCH)) * BATCH
    second = len(used) if held_out else first + int(usable * choose)
    calibration, choice, rest = map(used.select, np.split(np.arange(len(used)), [first, second]))
    confirmation = distinct(held_out.shuffled().select(slice(most_confirmation))).readable() if held_out else rest
    if not confirmation:
        raise FmxError(f"no picture of {confirmation.origin} can be read")
    spare = training.shuffled().select(slice(len(drawn), None))
    return Splits(calibration, choice, confirmation, spare, bool(held_out), test)
