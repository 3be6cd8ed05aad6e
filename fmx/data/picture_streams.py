"""Taking pictures from whatever a caller passes, some way ahead of their use."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fmx.core.errors import FmxError
from fmx.data.images import Picture, as_pixels

_BATCH_BYTES = 4 * 2**20  # of copies; a few batches are in flight for each core
_LARGEST_FILE_READ_AHEAD = 16 * 2**20


class Taken(NamedTuple):
    source: Picture  # what to report it as
    content: Picture  # what to decode
    size: int = 0  # the bytes that were copied


def take_pictures(images: Any, channels: int) -> Iterator[Taken]:
    """Yield one picture, or each of several. An iterator may reuse its buffer or file, so its pictures are copied."""
    if hasattr(images, "__array__"):
        images = np.asarray(images)
    if _is_one_picture(images, channels):
        images = [images]
    if isinstance(images, Sequence | np.ndarray):
        return (Taken(picture, picture) for picture in images)
    return map(_copied, images)


def in_batches(pictures: Iterable[Taken], largest: int, workers: int) -> Iterator[list[Taken]]:
    """Batches start small and grow, so that a few pictures still keep every worker busy."""
    batch: list[Taken] = []
    size = 0
    for count, picture in enumerate(pictures):
        batch.append(picture)
        size += picture.size
        if len(batch) >= min(largest, count // (2 * workers)) or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _is_one_picture(images: object, channels: int) -> bool:
    if not isinstance(images, np.ndarray):
        is_picture = isinstance(images, str | os.PathLike | bytes | bytearray | io.IOBase | Image.Image)
        return is_picture or not isinstance(images, Iterable)
    if images.dtype.kind in "OSU":  # of paths
        return False
    if images.ndim != 3 or images.shape[2] in (1, 3, 4):
        return images.ndim <= 3
    if (len(images), channels) in ((3, 1), (4, 1), (4, 3)):
        raise FmxError(
            f"an array of shape {images.shape} could be one colour picture or {len(images)} grey ones; "
            "pass [array] for one, or list(array) for several"
        )
    return len(images) == 3


def _copied(picture: Any) -> Taken:
    """A picture that cannot be copied is passed on as it is, and decoding reports the cause."""
    with suppress(Exception):
        if isinstance(picture, str | os.PathLike):
            if 0 < os.stat(picture).st_size <= _LARGEST_FILE_READ_AHEAD:
                with open(picture, "rb", buffering=0) as file:
                    content = file.readall()
                return Taken(picture, content, len(content))
        elif isinstance(picture, Image.Image):
            frame = picture.copy()
            return Taken(frame, frame, 4 * frame.width * frame.height)
        elif isinstance(picture, io.IOBase | bytearray | bytes):
            content = picture.read() if isinstance(picture, io.IOBase) else bytes(picture)
            return Taken(picture, content, len(content))
        else:
            pixels = as_pixels(picture).copy()
            return Taken(pixels, pixels, pixels.nbytes)
    return Taken(picture, picture)
