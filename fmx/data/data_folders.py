"""The `--data` layouts: IDX files, class folders, a folder with labels.csv, or a plain folder."""

import os
import re
from pathlib import Path

import numpy as np

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.data import labels as label_files
from fmx.data import splits
from fmx.data.datasets import Dataset
from fmx.data.folders import find_images, visible_names
from fmx.data.idx import IdxFile
from fmx.data.label_table import read_label_table
from fmx.data.splits import Split

SAMPLE = Path(__file__).parent / "bundled" / "sample"
SAMPLE_PICTURE = SAMPLE.with_suffix(".png")

_IDX_IMAGES = re.compile(r".*images[-.]idx[34]-ubyte(\.gz)?")
# MNIST uses the same file names, so Fashion-MNIST is known by how its two label files begin.
_FASHION_MNIST_OPENINGS = ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7])


def open_dataset(folder: StrPath, split: Split) -> Dataset:
    """Open a data folder. Where it holds both splits, take `split`; a test split never stands in for `train`."""
    root = Path(folder)
    if not root.is_dir():
        raise FmxError(f"data folder {root} " + ("is not a folder" if root.exists() else "does not exist"))
    names = visible_names(root)
    if idx_names := [name for name in names if _IDX_IMAGES.fullmatch(name) and (root / name).is_file()]:
        return _from_idx(root, idx_names, split)
    for nested in ("raw", "FashionMNIST/raw"):  # as torchvision downloads it
        if any((root / nested).glob("*idx3-ubyte*")):
            return open_dataset(root / nested, split)
    if table := next((name for name in names if name.lower() == "labels.csv"), None):
        return _from_table(root / table, split)
    folders = [name for name in names if (root / name).is_dir()]
    if splits.has_both_splits(folders) or (folders and all(map(splits.is_split_name, folders))):
        return _from_split_folders(root, splits.parts_for(split, folders, root), split)
    return _from_folders(root)


def _from_split_folders(root: Path, parts: list[str], split: Split) -> Dataset:
    """Take the best part, or the next test part if the best has no labels."""
    for part in parts[:1] + [name for name in parts[1:] if not splits.is_training_part(name)]:
        dataset = open_dataset(root / part, split)
        if dataset.targets is not None:
            break
    _announced(part, split, root)
    return dataset


def _announced(part: str, split: Split, source: Path) -> str:
    if split == "test" and splits.is_training_part(part):
        log.warning(f"{source} has no test split, so these are training pictures")
    return part


def _from_idx(root: Path, names: list[str], split: Split) -> Dataset:
    by_part = {splits.split_in_file_name(name): name for name in reversed(names)}
    name = by_part[_announced(splits.parts_for(split, by_part, root)[0], split, root)]
    images = IdxFile(root / name)
    if len(images.shape) < 3:
        raise FmxError(f"{root / name} holds no pictures")
    rows = np.arange(len(images))
    stem = re.sub(r"images([-.])idx[34]-ubyte.*", r"labels\1idx1-ubyte", name)
    label_path = next((path for path in (root / stem, root / f"{stem}.gz") if path.is_file()), None)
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


def _from_table(table: Path, split: Split) -> Dataset:
    entries = read_label_table(table)
    if all(parts := {entry.split for entry in entries.values()}):
        part = _announced(splits.parts_for(split, parts, table)[0], split, table)
        entries = {path: entry for path, entry in entries.items() if entry.split == part}
    elif splits.has_both_splits(parts):
        raise FmxError(f"{table} puts only some of its pictures in a split; put each in train, val or test")
    paths = sorted(entries)
    return _labelled(paths, [entries[path].label for path in paths])


def _labelled(paths: list[str], names: list[str]) -> Dataset:
    classes = sorted(set(names))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    index = {name: number for number, name in enumerate(classes)}
    return Dataset(paths, np.arange(len(paths)), np.array([index[name] for name in names]), tuple(classes))
