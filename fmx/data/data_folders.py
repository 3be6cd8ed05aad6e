"""What `--data` may hold: IDX files, tables of labels, class folders or plain pictures, whole or in splits."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from fmx.core.errors import FmxError, some
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.data.datasets import Dataset
from fmx.data.duplicates import without_copies_of
from fmx.data.folders import WHOLE_TABLES, find_images, is_label_table, visible_names
from fmx.data.idx import IDX_IMAGES, IdxFile, read_idx_labels
from fmx.data.label_table import Entry, LabelTable, read_label_table
from fmx.data.labels import whole_number
from fmx.data.splits import Folders, Split, is_split_word, split_depth, split_of

SAMPLE = Path(__file__).parent / "bundled" / "sample"
SAMPLE_PICTURE = SAMPLE.with_suffix(".png")

Parts = dict[Split | None, Callable[[], Dataset]]  # opened when asked for. None is a folder with no splits

_NO_CLASS = ("images", "unknown", "unlabeled", "unlabelled")  # as the only folder
_HELD_OUT: tuple[Split, ...] = ("test", "val")


class DataFolder:
    def __init__(self, folder: StrPath, multi_label: bool = False) -> None:
        self._root = Path(folder)
        if not self._root.is_dir():
            raise FmxError(f"data folder {folder} " + ("is not a folder" if self._root.exists() else "does not exist"))
        self._parts = {split: cache(part) for split, part in _find_parts(self._root, multi_label).items()}

    @property
    def has_training(self) -> bool:
        return bool(self._parts.keys() & {None, "train"})

    def training(self) -> Dataset:
        """A held-out split never stands in for the training one."""
        if not self.has_training:
            only = " and a ".join(map(str, self._parts))
            raise FmxError(f"{self._root} has only a {only} split, which fmx never trains or calibrates on; add train")
        return self._parts["train" if "train" in self._parts else None]()

    def held_out(self, split: Split) -> Dataset | None:
        """Return that split, less the pictures that are training ones too."""
        if split not in self._parts:
            return None
        pictures = self._parts[split]()
        return without_copies_of(self.training(), pictures) if self.has_training else pictures

    def for_scoring(self) -> Dataset:
        """Return the test split, or else the validation one, or else everything. Labelled pictures come first."""
        present = [split for split in _HELD_OUT if split in self._parts]
        labelled = (split for split in present if self._parts[split]().targets is not None)
        split = next(labelled, None)
        if split is None and present and not (self.has_training and self.training().targets is not None):
            split = present[0]
        if pictures := self.held_out(split) if split else None:
            return pictures
        if "train" in self._parts:
            log.warning(f"{self._root} has no labelled test split of its own, so these are training pictures")
        return self._parts[split]() if split else self.training()


def open_dataset(folder: StrPath, split: Split, multi_label: bool = False) -> Dataset:
    """Open the pictures of a data folder that are for training, or else those for scoring."""
    data = DataFolder(folder, multi_label)
    return data.training() if split == "train" else data.for_scoring()


def _find_parts(root: Path, multi_label: bool) -> Parts:
    files = [name for name in visible_names(root) if (root / name).is_file()]
    if idx_names := [name for name in files if IDX_IMAGES.fullmatch(name)]:
        return _one_each({name: partial(_from_idx, root / name) for name in idx_names}, root)
    for nested in ("raw", "FashionMNIST/raw", "MNIST/raw"):  # as torchvision downloads them
        if any((root / nested).glob("*idx3-ubyte*")):
            return _find_parts(root / nested, multi_label)
    if table := next((name for wanted in WHOLE_TABLES for name in files if name.lower() == wanted), None):
        return _table_parts(root / table, multi_label)
    if tables := [name for name in files if is_label_table(name)]:
        return _one_each({name: partial(_whole_table, root / name, multi_label) for name in tables}, root)
    return _folder_parts(root, multi_label)


def _one_each(named: dict[str, Callable[[], Dataset]], root: Path) -> Parts:
    """Sort files or folders into splits by their names. Of `test` and `test_old`, the plain name wins."""
    by_split: dict[Split | None, list[str]] = defaultdict(list)
    for name in named:
        by_split[split_of(name)].append(name)

    def only(names: list[str]) -> Dataset:
        names = [name for name in names if is_split_word(name.removesuffix(".csv"))] or names
        if len({name.removesuffix(".gz") for name in names}) > 1:
            raise FmxError(f"in {root}, {some(names)} could each be the {split_of(names[0])} split; rename or move one")
        return named[names[0]]()

    return {split: partial(only, names) for split, names in by_split.items()}


def _from_idx(path: Path) -> Dataset:
    images = IdxFile(path)
    if len(images.shape) < 3:
        raise FmxError(f"{path} holds no pictures")
    return Dataset(images, np.arange(len(images)), *read_idx_labels(path, len(images)), origin=str(path))


def _table_parts(path: Path, multi_label: bool) -> Parts:
    table = read_label_table(path, multi_label)
    parts: Parts = {}
    for split in dict.fromkeys(entry.split for entry in table.entries):
        entries = [entry for entry in table.entries if entry.split == split]
        origin = f"the {split} split of {path}" if split else str(path)
        parts[split] = partial(_from_table, table._replace(entries=entries), origin, multi_label)
    return parts


def _whole_table(path: Path, multi_label: bool) -> Dataset:
    """A competition's test table describes its pictures, but has no labels."""
    table = read_label_table(path, multi_label, needs_labels=split_of(path.stem) != "test")
    return _from_table(table, str(path), multi_label)


def _from_table(table: LabelTable, origin: str, multi_label: bool) -> Dataset:
    if not table.is_labelled:
        return _unlabelled([entry.path for entry in table.entries], origin)
    classes = list(table.classes) or sorted({label for entry in table.entries for label in entry.labels})
    if not table.classes and all(whole_number(name) is not None for name in classes):
        classes.sort(key=float)
    return _labelled(table.entries, classes, origin, multi_label)


def _folder_parts(root: Path, multi_label: bool) -> Parts:
    skip = len(os.path.join(root, ""))
    pictures = {path: tuple(path[skip:].split(os.sep)[:-1]) for path in find_images(root)}
    if not pictures:
        raise FmxError(f"{root} has no pictures or IDX files")
    depth = split_depth(set(pictures.values()), root)
    if depth is None:
        return {None: partial(_from_folders, pictures, str(root))}
    by_name: dict[str, dict[str, Folders]] = defaultdict(dict)
    for path, folders in pictures.items():
        by_name[folders[depth] if len(folders) > depth else ""][path] = folders[:depth] + folders[depth + 1 :]
    if strays := [path for name, inside in by_name.items() if not split_of(name) for path in inside]:
        log.info(f"leaving out {len(strays)} picture(s) that are in no split, such as {strays[0]}")

    def part(name: str) -> Dataset:
        above = {folders[:depth] for folders in by_name[name].values()}
        if len(above) > 1 or (depth and len({folders[:depth] for folders in pictures.values()}) > 1):
            return _from_folders(by_name[name], f"the {name} folders of {root}")
        folder = root.joinpath(*above.pop(), name)
        if any(each.lower() in WHOLE_TABLES for each in visible_names(folder)):
            return next(iter(_find_parts(folder, multi_label).values()))()
        return _from_folders({path: folders[depth:] for path, folders in by_name[name].items()}, str(folder))

    return _one_each({name: partial(part, name) for name in by_name if split_of(name)}, root)


def _from_folders(pictures: dict[str, Folders], origin: str) -> Dataset:
    """The classes are in the order in which torchvision's ImageFolder would number them."""
    paths, folders = list(pictures), list(pictures.values())
    while all(folders) and len({each[0] for each in folders}) == 1 and _is_wrapper(folders):
        folders = [each[1:] for each in folders]
    if not any(folders):
        _mention_unread_tables(Path(origin))
        return _unlabelled(paths, origin)
    if not all(folders):
        raise FmxError(f"{paths[folders.index(())]} lies beside the class folders; move it into one, or away")
    entries = [Entry(path, each[:1], None) for path, each in zip(paths, folders, strict=True)]
    return _labelled(entries, sorted({each[0] for each in folders}), origin, multi_label=False)


def _mention_unread_tables(folder: Path) -> None:
    names = visible_names(folder) if folder.is_dir() else []
    if tables := [name for name in names if Path(name).suffix.lower() in (".csv", ".tsv", ".txt", ".jsonl", ".xlsx")]:
        log.warning(f"not reading {some(tables)} in {folder}; save a table of labels as labels.csv")


def _is_wrapper(folders: list[Folders]) -> bool:
    """Say whether a lone folder only wraps the others, as one does that an archive unpacks into."""
    return all(len(each) > 1 for each in folders) or folders[0][0].lower() in _NO_CLASS or bool(split_of(folders[0][0]))


def _unlabelled(paths: list[str], origin: str) -> Dataset:
    return Dataset(paths, np.arange(len(paths)), None, (), origin)


def _labelled(entries: Sequence[Entry], classes: list[str], origin: str, multi_label: bool) -> Dataset:
    index = {name: number for number, name in enumerate(classes)}
    if multi_label:
        targets = np.zeros((len(entries), len(classes)), bool)
        for row, entry in zip(targets, entries, strict=True):
            row[[index[label] for label in entry.labels]] = True
    else:
        targets = np.array([index[entry.labels[0]] for entry in entries])
    return Dataset([entry.path for entry in entries], np.arange(len(entries)), targets, tuple(classes), origin)
