"""labels.csv: which picture has which label."""

import os
from pathlib import Path
from typing import NamedTuple

from fmx.core.errors import FmxError, some
from fmx.data.images import SUFFIXES
from fmx.data.labels import read_table, simplified
from fmx.data.splits import is_split_name

_LABEL_COLUMNS = ("label", "labels", "class", "classname", "labelname", "category", "classindex", "classid", "target")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")


class Entry(NamedTuple):
    label: str
    split: str  # from a column or the picture's top folder; empty if neither names one


def read_label_table(table: Path) -> dict[str, Entry]:
    """Return each picture's entry by its path. Rows above the heading are a title, and are skipped."""

    def locate(cell: str) -> str:
        return os.path.join(table.parent, cell.replace("\\", "/"))

    rows = read_table(table)
    first = next((n for n, row in enumerate(rows) if any(os.path.isfile(locate(cell)) for cell in row)), None)
    if first is None:
        raise FmxError(f"{table} names no file that exists; each row needs a file name and a label")
    file_column = next(n for n, cell in enumerate(rows[first]) if os.path.isfile(locate(cell)))
    first = _first_data_row(rows, first, file_column)
    header = [simplified(cell) for cell in rows[first - 1]] if first else []
    label_column, split_column = (
        next((header.index(name) for name in names if name in header), None)
        for names in (_LABEL_COLUMNS, _SPLIT_COLUMNS)
    )
    if label_column is None:
        others = [n for n, cell in enumerate(rows[first]) if cell and n not in (file_column, split_column)]
        if len(others) != 1:
            raise FmxError(f"cannot tell which column of {table} holds the labels; head it 'label'")
        label_column = others[0]
    columns = len(header) if len(header) > 1 else len(rows[first])

    entries: dict[str, Entry] = {}
    for row in rows[first:]:
        if len(row) <= max(file_column, label_column, split_column or 0) or not row[label_column] or any(row[columns:]):
            raise FmxError(f"{table}: the row {some(row)} needs one file and one label; quote a name that has a comma")
        path = locate(row[file_column])
        split = Path(row[file_column].replace("\\", "/")).parts[:1] if split_column is None else (row[split_column],)
        entry = Entry(row[label_column], split[0] if split and is_split_name(split[0]) else "")
        if entries.setdefault(path, entry) != entry:
            raise FmxError(f"{table} gives {row[file_column]} two different labels or splits")
    if missing := [path for path in entries if not os.path.isfile(path)]:
        raise FmxError(f"{table} names files that do not exist: {some(missing)}")
    return entries


def _first_data_row(rows: list[list[str]], first_found: int, file_column: int) -> int:
    """Rows just above the first file that exists may name missing files, and must not pass for headings."""
    for number in reversed(range(first_found)):
        if {simplified(cell) for cell in rows[number]}.intersection(_LABEL_COLUMNS):
            return number + 1
    while first_found and Path("".join(rows[first_found - 1][file_column:][:1])).suffix.lower() in SUFFIXES:
        first_found -= 1
    return first_found
