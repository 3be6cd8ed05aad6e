"""Text files and CSV tables."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from fmx.core.errors import FmxError


class Row(NamedTuple):
    line: int  # where it starts in the file
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FmxError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise FmxError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def read_table(path: Path) -> list[Row]:
    """Read the rows that are not empty. The separator is the tab, semicolon or comma that most lines have."""
    text = read_text(path)
    unquoted = re.sub(r'"[^"\n]*"', "", text).split("\n")
    separator = max("\t;,", key=lambda each: sum(each in line for line in unquoted))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(separator in cell.partition("\n")[2] for cell in cells):
                raise csv.Error("a quoted cell swallows the rows below it")
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(Row(line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise FmxError(f"{path}, line {line}: {error}; check its quotation marks") from error
    return rows


def heading(cell: str) -> str:
    """Return a column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", cell.casefold())
