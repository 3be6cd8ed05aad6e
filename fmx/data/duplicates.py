"""Copies of one picture, which are no new evidence about a model."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection

import numpy as np

from fmx.core.files import sha256
from fmx.core.progress import log
from fmx.data.datasets import Dataset


def fingerprints(pictures: Dataset, only_sizes: Collection[int] | None = None) -> list[str]:
    """Hash each picture's bytes. A file that is unreadable, or of none of `only_sizes`, is known by its name."""
    found = []
    for picture in map(pictures.picture, range(len(pictures))):
        if isinstance(picture, np.ndarray):
            found.append(hashlib.sha256(picture.data).hexdigest())
            continue
        try:
            found.append(sha256(picture) if only_sizes is None or _size(picture) in only_sizes else picture)
        except OSError:
            found.append(picture)
    return found


def distinct(pictures: Dataset) -> Dataset:
    """Keep the first of each set of copies."""
    shared_sizes = {size for size, count in Counter(_sizes(pictures)).items() if count > 1}
    _, first = np.unique(fingerprints(pictures, shared_sizes), return_index=True)
    if len(first) < len(pictures):
        log.info(f"{len(pictures) - len(first)} picture(s) in {pictures.origin} are duplicates, and count once")
    return pictures.select(np.sort(first))


def without_copies_of(seen: Dataset, pictures: Dataset) -> Dataset:
    shared_sizes = set(_sizes(seen)) & set(_sizes(pictures))
    known = set(fingerprints(seen, shared_sizes))
    is_new = np.array([each not in known for each in fingerprints(pictures, shared_sizes)], bool)
    if not is_new.all():
        log.warning(
            f"leaving out {(~is_new).sum()} picture(s) of {pictures.origin}: duplicates of some in {seen.origin}"
        )
    return pictures.select(is_new)


def effective_count(copies: Collection[int]) -> float:
    """Return how many different pictures would give a share as precise as one over these numbers of copies."""
    return sum(copies) ** 2 / sum(count**2 for count in copies)


def _sizes(pictures: Dataset) -> list[int]:
    return [_size(pictures.pictures[row]) for row in pictures.rows] if isinstance(pictures.pictures, list) else []


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
