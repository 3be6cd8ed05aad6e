"""The pictures that training sets aside. `calibrate` finds the same ones again, from the run's seed."""

from collections import Counter

import numpy as np

from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.core.progress import log
from fmx.data.data_folders import DataFolder
from fmx.data.datasets import Dataset
from fmx.data.duplicates import fingerprints

_MAX_VALIDATION_IMAGES = 3000


def with_validation(training: Dataset, folder: DataFolder, card: Card, seed: int) -> tuple[Dataset, Dataset]:
    """Return the training pictures and the folder's `val` split. Without one, some are set aside."""
    own = folder.held_out("val")
    if own and (own.targets is not None or training.targets is None):
        own = own.matched_to(card).shuffled(seed).select(slice(_MAX_VALIDATION_IMAGES)).readable()
        if own:
            return training, own
    return split_validation(training, seed)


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
