"""Finding the pictures in folders."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.data.images import looks_like_image
from fmx.data.splits import split_of

WHOLE_TABLES = ("labels.csv", "metadata.csv", "_classes.csv")

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN")


class FoundFiles(chain[str]):
    """Paths of files that stay as they are, so none has to be read before the next is asked for."""


def find_images(paths: StrPath | Iterable[StrPath]) -> Iterator[str]:
    """Yield named files as they are, and the pictures under named folders in sorted order."""
    named = [paths] if isinstance(paths, str | os.PathLike) else paths
    return (FoundFiles if isinstance(named, Sequence) else chain).from_iterable(map(_pictures_at, named))


def _pictures_at(path: StrPath) -> Iterable[str]:
    return _walk(os.fspath(path), frozenset()) if os.path.isdir(path) else [os.fspath(path)]


def check_not_data(path: StrPath) -> None:
    """Refuse to write a report over a picture or a file of labels, which a data folder may have supplied."""
    name = os.path.basename(os.path.realpath(path)).lower()
    is_data = name == "labels.txt" or is_label_table(name) or "-ubyte" in name
    if os.path.isfile(path) and (is_data or looks_like_image(os.fspath(path))):
        raise FmxError(f"{path} holds pictures or labels; choose another output path")


def is_label_table(name: str) -> bool:
    """Say whether a file's name is that of a whole data set's table, or of one split's, such as train_labels.csv."""
    is_plain = re.fullmatch(r"(?i)[a-z]+([ _-]?(labels?|set|data|classes))?\.csv", name)
    return name.lower() in WHOLE_TABLES or bool(is_plain and split_of(name.removesuffix(".csv")))


def visible_names(folder: StrPath) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name not in _SYSTEM_FOLDERS)


def _walk(folder: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that loops
        return
    try:
        names = visible_names(folder)
    except OSError:
        yield folder  # reading it reports the cause, and the other files still get answers
        return
    for name in names:
        path = os.path.join(folder, name)
        if os.path.isfile(path) or not os.path.exists(path):  # never a pipe or a device, which could block
            if looks_like_image(path):
                yield path
        elif os.path.isdir(path):
            yield from _walk(path, ancestors | {real})
