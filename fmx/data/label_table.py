"""A table that says which picture has which label, such as labels.csv."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fmx.core.errors import FmxError, some
from fmx.data.folders import find_images
from fmx.data.images import SUFFIXES
from fmx.data.splits import Split, split_depth, split_of
from fmx.data.tables import Row, heading, read_table

_LABEL_HEADINGS = (
    "label", "labels", "class", "classname", "labelname", "category", "tags", "classindex", "classid", "target",
)  # fmt: skip
_SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_MARKS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_SURVEYED_ROWS = 200


class Entry(NamedTuple):
    path: str
    labels: tuple[str, ...]
    split: Split | None


class LabelTable(NamedTuple):
    entries: list[Entry]
    classes: tuple[str, ...]  # if each has a column, in their order; else empty
    is_labelled: bool


def read_label_table(table: Path, multi_label: bool = False, needs_labels: bool = True) -> LabelTable:
    pictures, rows = _Pictures(table), read_table(table)
    file_column, first = _file_column(rows, pictures)
    headings, rows = _heading_and_body(rows, first, file_column)
    width = len(headings or rows[0].cells)
    for row in rows:
        if any(row.cells[width:]):
            raise _row_error(table, row, "it has more cells than the first; quote a name that has a comma")
    others = [n for n in range(width) if n != file_column and any(row.cell(n) for row in rows)]
    others = [n for n in others if not headings or headings[n]]  # pandas heads its row numbers with nothing
    split_column, splits = _splits(table, rows, headings, others)
    label_columns, classes = _label_columns(
        table, rows, headings, [n for n in others if n != split_column], multi_label
    )
    if len(label_columns) > 1 and not classes:
        if needs_labels:
            raise FmxError(f"cannot tell which column of {table} holds the labels; head it 'label'")
        label_columns = []

    entries: dict[str, tuple[Row, Entry]] = {}
    for row, split in zip(rows, splits, strict=True):
        path = pictures.only(row, row.cell(file_column), split)
        labels = _labels(table, row, label_columns, classes, multi_label)
        earlier_row, earlier = entries.setdefault(path, (row, Entry(path, labels, split)))
        if earlier_row.cell(file_column) != row.cell(file_column):
            raise _row_error(table, row, f"it names the file of line {earlier_row.line} in another way")
        if earlier.split != split or (earlier.labels != labels and not multi_label):
            cure = "for several tags, pass --task multi-label"
            raise _row_error(
                table, row, f"with line {earlier_row.line}, a file has two different labels or splits; {cure}"
            )
        entries[path] = earlier_row, earlier._replace(labels=tuple(dict.fromkeys(earlier.labels + labels)))
    listed = [entry for _, (_, entry) in sorted(entries.items())]
    return LabelTable(
        listed if split_column is not None else _split_by_path(table, listed), classes, bool(label_columns)
    )


class _Pictures:
    """Finds the file that a cell names: by its path from the table, or else by its name, with or without a suffix."""

    def __init__(self, table: Path) -> None:
        self.table = table

    def find(self, cell: str) -> list[str]:
        relative = os.path.normpath(cell.replace("\\", "/"))
        if os.path.isfile(path := os.path.normpath(os.path.join(self.table.parent, relative))):
            return [path]
        folder, name = os.path.split(relative)
        if PureWindowsPath(cell).anchor:  # from another machine, so only its end can be compared
            found = self._by_name.get(name, [])
            return [path for path in found if Path(path).parent.name == Path(folder).name] or found
        return [path for path in self._by_name.get(name, ()) if not folder or Path(path).parent.match(folder)]

    def only(self, row: Row, cell: str, split: Split | None) -> str:
        found = self.find(cell) if cell else []
        if len(found) > 1 and (split := split or split_of(self.table.stem)):
            found = [path for path in found if split in map(split_of, _folders(path, self.table))] or found
        if len(found) != 1:
            problem = f"could be {' or '.join(found[:2])}; give its path" if found else "does not exist"
            raise _row_error(self.table, row, f"the picture {cell!r} {problem}")
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for path in map(os.path.normpath, find_images(self.table.parent)):
            stem = Path(path).stem
            for name in {os.path.basename(path), stem, stem.lstrip("0") if stem.isdecimal() else stem} - {
                ""
            }:  # a spreadsheet drops zeros
                by_name[name].append(path)
        return by_name


def _file_column(rows: list[Row], pictures: _Pictures) -> tuple[int, int]:
    """Return the column that names the most pictures, and the first row that names one there."""
    surveyed = rows[:_SURVEYED_ROWS]
    columns = range(max((len(row.cells) for row in surveyed), default=0))
    named = [n for n in columns if any(Path(row.cell(n)).suffix.lower() in SUFFIXES for row in surveyed)]
    found = {n: [pictures.find(row.cell(n)) if row.cell(n) else [] for row in surveyed] for n in named or columns}
    counts = {n: len({paths[0] for paths in each if paths}) for n, each in found.items()}
    if not any(counts.values()):
        example = f", as in {some(surveyed[-1].cells)}" if surveyed else ""
        raise FmxError(f"{pictures.table} names no file that exists{example}; give paths from the table")
    is_counter = {n: [row.cell(n) for row in surveyed[:3]] == ["", "0", "1"] for n in counts}
    column = max(counts, key=lambda n: (not is_counter[n], counts[n]))
    return column, next(number for number, paths in enumerate(found[column]) if paths)


def _heading_and_body(rows: list[Row], first: int, file_column: int) -> tuple[list[str], list[Row]]:
    """Above the first picture that exists there may be a title, a heading, and rows whose files are missing."""
    wide = [number for number in range(first) if sum(map(bool, rows[number].cells)) > 1 or len(rows[first].cells) == 1]
    known = [number for number in wide if set(map(heading, rows[number].cells)) & set(_LABEL_HEADINGS)]
    if not wide:
        return [], rows[first:]
    top = known[-1] if known else wide[0]
    values = {cell for row in rows[first:] for cell in row.cells if not cell.isdecimal()} - {""}
    is_data = Path(rows[top].cell(file_column)).suffix.lower() in SUFFIXES or values.intersection(rows[top].cells)
    return ([], rows[top:]) if is_data and not known else (rows[top].cells, rows[top + 1 :])


def _splits(
    table: Path, rows: list[Row], headings: list[str], columns: Sequence[int]
) -> tuple[int | None, list[Split | None]]:
    """Find the column that is headed as splits are, or holds only their names, or marks one of them, like is_valid."""
    for column in columns:
        name = headings[column] if headings else ""
        values = {row.cell(column) for row in rows}
        splits = {value: split_of(value) for value in values}
        marked = split_of(name) if all(value.lower() in _MARKS for value in values) else None
        if marked and (heading(name).startswith("is") or len(columns) == 2):
            rest: Split = "test" if marked == "train" else "train"
            return column, [marked if _MARKS[row.cell(column).lower()] else rest for row in rows]
        is_splits = all(splits.values()) and len(columns) > 1 and heading(name) not in _LABEL_HEADINGS
        if is_splits or heading(name) in _SPLIT_HEADINGS:
            if row := next((row for row in rows if not splits[row.cell(column)]), None):
                raise _row_error(table, row, f"{row.cell(column)!r} is no split; use train, val or test")
            return column, [splits[row.cell(column)] for row in rows]
    return None, [None] * len(rows)


def _split_by_path(table: Path, entries: list[Entry]) -> list[Entry]:
    folders = [_folders(entry.path, table) for entry in entries]
    depth = split_depth(set(folders))
    if depth is None:
        splits = [split_of(Path(entry.path).stem) for entry in entries]
        if not all(splits) or len(set(splits)) == 1:
            return entries
    else:
        splits = [split_of(path[depth]) if len(path) > depth else None for path in folders]
    if not all(splits):
        raise FmxError(f"{table} puts {entries[splits.index(None)].path} in no split; put it in train, val or test")
    return [entry._replace(split=split) for entry, split in zip(entries, splits, strict=True)]


def _folders(path: str, table: Path) -> tuple[str, ...]:
    return Path(os.path.relpath(path, table.parent)).parts[:-1]


def _label_columns(
    table: Path, rows: list[Row], headings: list[str], columns: list[int], multi_label: bool
) -> tuple[list[int], tuple[str, ...]]:
    """Return the columns that could hold the labels; or a column for each class, and their names."""
    names = {heading(headings[column]): column for column in range(len(headings))}
    if headed := [names[name] for name in _LABEL_HEADINGS if name in names]:
        for other in () if "label" in names else headed[1:]:
            pairs = {(row.cell(headed[0]), row.cell(other)) for row in rows}
            if any(len(set(side)) != len(pairs) for side in zip(*pairs, strict=True)):
                raise FmxError(f"in {table}, the labels could be {some(headings[n] for n in headed)}; head one 'label'")
        return headed[:1], ()
    marks = [n for n in columns if all(row.cell(n).lower() in _MARKS for row in rows[:_SURVEYED_ROWS] if row.cell(n))]
    if headings and len(marks) >= (1 if multi_label else 2):
        return marks, tuple(headings[column] for column in marks)
    return columns, ()


def _labels(table: Path, row: Row, columns: list[int], classes: tuple[str, ...], multi_label: bool) -> tuple[str, ...]:
    cells = [row.cell(column) for column in columns]
    if classes:
        if bad := [cell for cell in cells if cell and cell.lower() not in _MARKS]:
            raise _row_error(table, row, f"a class's column holds {bad[0]!r}, not 0 or 1")
        cells = [name for name, cell in zip(classes, cells, strict=True) if _MARKS.get(cell.lower())]
    labels = tuple(filter(None, cells))
    if columns and len(labels) != 1 and not multi_label:
        raise _row_error(table, row, f"it needs one label, and has {len(labels)}; for tags, pass --task multi-label")
    return labels


def _row_error(table: Path, row: Row, problem: str) -> FmxError:
    return FmxError(f"{table}, line {row.line}: {problem}")
