"""Taking pictures from whatever a caller passes, some way ahead of their use."""

import io
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fmx.core.card import Order, check_choice
from fmx.core.errors import FmxError, ImageError
from fmx.data.folders import FoundFiles
from fmx.data.images import Picture, as_pixels

_BATCH_BYTES = 4 * 2**20  # of copies; a few batches are in flight for each core
_LARGEST_FILE_READ_AHEAD = 16 * 2**20
_LIVE_SECONDS = 0.004  # a source that takes longer over a picture is waiting for something, not listing files


class Taken(NamedTuple):
    source: Picture  # what to report it as
    content: Picture  # what to decode
    size: int = 0  # the bytes that were copied
    is_urgent: bool = False  # it must be answered before the next one is asked for


def take_pictures(images: Any, channels: int, order: Order = "rgb") -> Iterator[Taken]:
    """Yield one picture, or each of several. `order` is that of the channels of arrays."""
    check_choice("order", order, Order)
    if hasattr(images, "__array__"):
        images = np.asarray(images)
    if _is_one_picture(images, channels):
        images = [images]
    is_stored = isinstance(images, Sequence | np.ndarray | FoundFiles)
    pictures = (Taken(picture, picture) for picture in images) if is_stored else _from_iterator(iter(images))
    return map(_from_bgr, pictures) if order == "bgr" else pictures


def in_runs(pictures: Iterator[Taken]) -> Iterator[Iterator[Taken]]:
    """Split after each urgent picture. Within a run, pictures may be taken ahead of their answers."""

    def run(picture: Taken | None) -> Iterator[Taken]:
        while picture is not None:
            yield picture
            picture = None if picture.is_urgent else next(pictures, None)

    return map(run, pictures)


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


def _from_iterator(pictures: Iterator[Any]) -> Iterator[Taken]:
    """A camera's frames would grow stale if they were read ahead. Files are, for as long as they come at once."""
    asked = -float("inf")
    for picture in pictures:
        is_frame = isinstance(picture, Image.Image) or hasattr(picture, "__array__")
        if is_frame or time.perf_counter() - asked > _LIVE_SECONDS:
            yield _copied(picture)._replace(is_urgent=True)
        else:
            yield _copied(picture)
        asked = time.perf_counter()


def _from_bgr(taken: Taken) -> Taken:
    """An array that is no picture is passed on as it is, and decoding reports the cause."""
    with suppress(ImageError):
        if hasattr(taken.content, "__array__") and (pixels := as_pixels(taken.content)).ndim == 3:
            height, width, channels = pixels.shape
            mode, stored = ("RGB", "BGR") if channels == 3 else ("RGBA", "BGRA")
            return taken._replace(content=Image.frombytes(mode, (width, height), pixels.tobytes(), "raw", stored))
    return taken


def _copied(picture: Any) -> Taken:
    """An iterator may reuse its buffer or file. A picture that cannot be copied is left for decoding to report."""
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
