"""IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import shutil
import struct
import tempfile
import threading
import weakref
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from fmx.core.errors import FmxError, first_line
from fmx.data.labels import FASHION_MNIST, read_labels

IDX_IMAGES = re.compile(r".*images[-.]idx[34]-ubyte(\.gz)?")

# MNIST uses the same file names, so Fashion-MNIST is known by how its two label files begin.
_FASHION_MNIST_OPENINGS = ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7])
_UNSIGNED_BYTES = b"\x00\x00\x08"


class IdxFile:
    """An array of unsigned bytes, read one record at a time so that memory stays flat."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = _unpacked(path)
        except (OSError, EOFError, zlib.error) as error:
            raise FmxError(f"cannot read {path}: {first_line(error)}") from error
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        magic = self._file.read(4)
        rank = magic[3] if len(magic) == 4 and magic.startswith(_UNSIGNED_BYTES) else 0
        sizes = self._file.read(4 * rank)
        if not 1 <= rank <= 4 or len(sizes) != 4 * rank:
            raise FmxError(f"{path} is not an IDX file of unsigned bytes")
        self.shape: tuple[int, ...] = struct.unpack(f">{rank}I", sizes)
        self._start = self._file.tell()
        found, promised = self._file.seek(0, 2) - self._start, math.prod(self.shape)
        if found != promised or not found:
            raise FmxError(f"{path} is empty or damaged: its header promises {promised} bytes, and it has {found}")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        return self.read(index, 1)[0]

    def read(self, first: int, count: int) -> np.ndarray:
        record = math.prod(self.shape[1:])
        with self._lock:
            self._file.seek(self._start + first * record)
            content = self._file.read(count * record)
        return np.frombuffer(content, np.uint8).reshape(count, *self.shape[1:])


def read_idx_labels(images: Path, count: int) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Return the targets and the class names that go with a file of pictures, if there are any."""
    stem = re.sub(r"images([-.])idx[34]-ubyte.*", r"labels\1idx1-ubyte", images.name)
    path = next((path for name in (stem, f"{stem}.gz") if (path := images.with_name(name)).is_file()), None)
    if path is None:
        return None, ()
    file = IdxFile(path)
    if file.shape != (count,):
        raise FmxError(f"{path} has {len(file)} labels for {count} images")
    targets = file.read(0, count).astype(np.int64)
    if (names := images.with_name("labels.txt")).exists():
        classes = read_labels(names).labels
        if targets.min() == 1 and targets.max() == len(classes):
            targets -= 1
        if targets.max() >= len(classes):
            raise FmxError(f"{names} has {len(classes)} names, but the labels go up to {targets.max()}")
        return targets, classes
    if targets[:10].tolist() in _FASHION_MNIST_OPENINGS and targets.max() < len(FASHION_MNIST):
        return targets, FASHION_MNIST
    present, targets = np.unique(targets, return_inverse=True)
    return targets, tuple(map(str, present))


def _unpacked(path: Path) -> IO[bytes]:
    if path.suffix != ".gz":
        return path.open("rb")
    scratch = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the IdxFile
    with gzip.open(path) as packed:
        shutil.copyfileobj(packed, scratch)
    scratch.seek(0)
    return scratch
