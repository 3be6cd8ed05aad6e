"""The `--data` layouts: IDX files, class folders, a folder with labels.csv, or a plain folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from fmx.runtime import labels as label_files
from fmx.runtime.card import Card, Preprocessing
from fmx.runtime.errors import FmxError, ImageError, some
from fmx.runtime.files import StrPath
from fmx.runtime.folders import find_images, visible_names
from fmx.runtime.idx import IdxFile
from fmx.runtime.images import Picture
from fmx.runtime.preprocess import prepare, to_tensor

Split = Literal["train", "test"]

SAMPLE = Path(__file__).parent / "bundled" / "sample"
SAMPLE_PICTURE = SAMPLE.with_suffix(".png")

_SPLIT_FOLDERS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_IDX_IMAGES = re.compile(r".*images[-.]idx[34]-ubyte(\.gz)?")
# MNIST uses the same file names, so Fashion-MNIST is known by how its two label files begin.
_FASHION_MNIST_OPENINGS = ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7])
_LABEL_COLUMNS = ("label", "labels", "class", "classname", "labelname", "category", "classindex", "classid", "target")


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


def open_dataset(folder: StrPath, split: Split) -> Dataset:
    """Open a data folder. Where it holds both splits, take `split`; a test split never stands in for `train`."""
    root = Path(folder)
    if not root.is_dir():
        raise FmxError(f"data folder {root} " + ("is not a folder" if root.exists() else "does not exist"))
    names = visible_names(root)
    if idx_names := [name for name in names if _IDX_IMAGES.fullmatch(name)]:
        return _from_idx(root, idx_names, split)
    for nested in ("raw", "FashionMNIST/raw"):  # as torchvision downloads it
        if any((root / nested).glob("*idx3-ubyte*")):
            return open_dataset(root / nested, split)
    if table := next((name for name in names if name.lower() == "labels.csv"), None):
        return _from_table(root / table)
    folders = {name.lower(): root / name for name in names if (root / name).is_dir()}
    if folders and set(folders) <= {*_SPLIT_FOLDERS["train"], *_SPLIT_FOLDERS["test"]}:
        for name in (*_SPLIT_FOLDERS[split], *_SPLIT_FOLDERS["train"]):
            if name in folders:
                return open_dataset(folders[name], split)
        raise _only_test_split(root)
    return _from_folders(root)


def _only_test_split(root: Path) -> FmxError:
    return FmxError(f"{root} has only a test split, which fmx never trains or calibrates on; add training images")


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


def _from_idx(root: Path, names: list[str], split: Split) -> Dataset:
    test = [name for name in names if "t10k" in name or "test" in name]
    train = [name for name in names if name not in test]
    if split == "train" and not train:
        raise _only_test_split(root)
    name = (test if split == "test" and test else train)[0]
    images = IdxFile(root / name)
    if len(images.shape) < 3:
        raise FmxError(f"{root / name} holds no pictures")
    rows = np.arange(len(images))
    stem = re.sub(r"images([-.])idx[34]-ubyte.*", r"labels\1idx1-ubyte", name)
    label_path = next((path for path in (root / stem, root / f"{stem}.gz") if path.exists()), None)
    if label_path is None:
        return Dataset(images, rows, None, ())
    label_file = IdxFile(label_path)
    if label_file.shape != (len(images),):
        raise FmxError(f"{label_path} has {len(label_file)} labels for {len(images)} images")
    targets = label_file.read(0, len(images)).astype(np.int64)
    if (root / "labels.txt").exists():
        classes = label_files.read_labels(root / "labels.txt")
        if targets.max() >= len(classes):
            raise FmxError(f"{root / 'labels.txt'} has {len(classes)} names, but the labels go up to {targets.max()}")
    elif targets[:10].tolist() in _FASHION_MNIST_OPENINGS and targets.max() < 10:
        classes = label_files.FASHION_MNIST
    else:
        classes = label_files.numbered(int(targets.max()) + 1)
    return Dataset(images, rows, targets, classes)


def _from_folders(root: Path) -> Dataset:
    paths = list(find_images([root]))
    if not paths:
        raise FmxError(f"{root} has no pictures or IDX files")
    skip = len(os.path.join(root, ""))
    parts = (path[skip:].partition(os.sep) for path in paths)
    classes = [folder if separator else "" for folder, separator, _ in parts]
    if not any(classes):
        return Dataset(paths, np.arange(len(paths)), None, ())
    if not all(classes):
        raise FmxError(f"{paths[classes.index('')]} lies beside the class folders; move it into one, or away")
    return _labelled(paths, classes)


def _from_table(table: Path) -> Dataset:
    def locate(cell: str) -> str:
        return os.path.join(table.parent, cell.replace("\\", "/"))

    rows = label_files.read_table(table)
    first = next((n for n, row in enumerate(rows) if any(os.path.isfile(locate(cell)) for cell in row)), None)
    if first is None:
        raise FmxError(f"{table} names no file that exists; each row needs a file name and a label")
    file_column = next(n for n, cell in enumerate(rows[first]) if os.path.isfile(locate(cell)))
    while first and len(rows[first - 1]) > file_column and re.search(r"\.[a-zA-Z]{3,4}$", rows[first - 1][file_column]):
        first -= 1  # a missing file, not a heading
    header = [label_files.simplified(cell) for cell in rows[first - 1]] if first else []
    label_column = next((header.index(name) for name in _LABEL_COLUMNS if name in header), None)
    if label_column is None:
        others = [n for n, cell in enumerate(rows[first]) if cell and n != file_column]
        if len(others) != 1:
            raise FmxError(f"cannot tell which column of {table} holds the labels; head it 'label'")
        label_column = others[0]
    columns = max(len(header), len(rows[first]) if not header else 0)

    labels: dict[str, str] = {}
    for row in rows[first:]:
        if len(row) <= max(file_column, label_column) or not row[label_column] or any(row[columns:]):
            raise FmxError(f"{table}: the row {some(row)} needs one file and one label; quote a name that has a comma")
        if labels.setdefault(locate(row[file_column]), row[label_column]) != row[label_column]:
            raise FmxError(f"{table} gives {row[file_column]} two different labels")
    if missing := [path for path in labels if not os.path.isfile(path)]:
        raise FmxError(f"{table} names files that do not exist: {some(missing)}")
    paths = sorted(labels)
    return _labelled(paths, [labels[path] for path in paths])


def _labelled(paths: list[str], names: list[str]) -> Dataset:
    classes = sorted(set(names))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    index = {name: number for number, name in enumerate(classes)}
    return Dataset(paths, np.arange(len(paths)), np.array([index[name] for name in names]), tuple(classes))
