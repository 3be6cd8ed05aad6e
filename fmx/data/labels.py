"""A model's class names, from a list or a file."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fmx.core.card import Card
from fmx.core.errors import FmxError, some
from fmx.core.files import StrPath, existing_file
from fmx.data.tables import heading, read_table, read_text

FASHION_MNIST = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip

Labels = Sequence[str] | StrPath

_NAME_HEADINGS = ("name", "classname", "labelname", "displayname", "label", "labels", "class", "classes", "category")
_WORDNET_ID = r"n\d{8}"
_KEYED_LINE = re.compile(rf"(\d{{1,9}}|{_WORDNET_ID})(?:\s*[:,;]\s*|\s+)(\S.*)")


class ClassNames(NamedTuple):
    labels: tuple[str, ...]
    aliases: dict[str, int]  # other names that the file gave them


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def whole_number(text: str) -> int | None:
    """Read a class number, however a spreadsheet or a script padded it."""
    found = re.fullmatch(r"(\d{1,9})(\.0+)?", text.strip())
    return int(found[1]) if found else None


def check_label_count(card: Card, scores: int) -> None:
    is_binary = scores == 1 and card.task == "single-label"
    if len(card.labels) != (2 if is_binary else scores):
        classes = "one score, for 2" if is_binary else scores
        raise FmxError(f"there are {len(card.labels)} labels, but the model has {classes} classes; check --labels")


def read_labels(labels: Labels) -> ClassNames:
    """Take names as they are, or from a JSON, CSV or text file."""
    if not isinstance(labels, str) and isinstance(labels, Iterable):
        return names_in_json(labels if isinstance(labels, Mapping) else list(map(str, labels)), "labels")
    path = existing_file(labels, "labels file")
    if path.suffix.lower() == ".json":
        try:
            names = names_in_json(json.loads(read_text(path)), str(path))
        except (ValueError, RecursionError) as error:
            raise FmxError(f"{path} is not valid JSON: {error}") from error
    elif path.suffix.lower() in (".csv", ".tsv"):
        names = _names_in_table(path)
    else:
        names = _names_in_lines([line.strip() for line in read_text(path).split("\n") if line.strip()])
    if not names.labels:
        raise FmxError(f"{path} has no labels; write one name per line")
    return names


def names_in_json(content: object, source: str) -> ClassNames:
    """Read a list of names, or a mapping between numbers and names in either direction."""
    if isinstance(content, Mapping):
        content = content.get("id2label", content)
    if isinstance(content, list | tuple) and all(isinstance(name, str | int) for name in content):
        return ClassNames(tuple(map(str, content)), {})
    if isinstance(content, Mapping) and content:
        if all(isinstance(number, int) for number in content.values()):
            return _in_number_order(list(map(str, content.values())), list(map(str, content)), source)
        if all(isinstance(name, str) for name in content.values()):
            return _in_number_order(list(map(str, content)), list(content.values()), source)
        if all(isinstance(pair, list) and len(pair) == 2 for pair in content.values()):  # a WordNet id and a name
            ids, names = (
                _in_number_order(list(content), list(each), source) for each in zip(*content.values(), strict=True)
            )
            return _with_aliases(names, ids.labels)
    raise FmxError(f"{source} must hold a list of names, or a mapping between class numbers and names such as id2label")


def _names_in_lines(lines: list[str]) -> ClassNames:
    whole = ClassNames(tuple(lines), {})
    keyed = [found.groups() for line in lines if (found := _KEYED_LINE.fullmatch(line))]
    if not lines or len(keyed) < len(lines):
        return whole
    keys, names = (list(each) for each in zip(*keyed, strict=True))
    if all(re.fullmatch(_WORDNET_ID, key) for key in keys):
        return _with_aliases(ClassNames(tuple(names), {}), keys)
    if not _counts_classes(keys) or len(set(names)) < 0.9 * len(names):  # such as "1 star", "2 stars", "3 stars"
        return whole
    return _with_aliases(_in_number_order(keys, names, ""), _in_number_order(keys, lines, "").labels)


def _names_in_table(path: Path) -> ClassNames:
    rows = read_table(path)
    width = sum(map(bool, rows[-1].cells)) if rows else 0
    while len(rows) > 1 and width > 1 and sum(map(bool, rows[0].cells)) == 1 and not rows[0].cells[0].isdecimal():
        rows.pop(0)  # a title
    if len(rows) <= 1:
        return ClassNames(tuple(cell for row in rows for cell in row.cells if cell), {})
    columns = [[row.cell(n) for row in rows] for n in range(max(len(row.cells) for row in rows))]
    columns = [column for column in columns if any(column)]
    headings = [heading(column[0]) for column in columns]
    has_heading = any(each in _NAME_HEADINGS for each in headings)
    if has_heading or any(whole_number(column[0]) is None and _are_numbers(column[1:]) for column in columns):
        rows, columns = rows[1:], [column[1:] for column in columns]
    if len(columns) == 1:
        return ClassNames(tuple(columns[0]), {})

    ids = [column for column in columns if all(re.fullmatch(_WORDNET_ID, cell) for cell in column)]
    texts = [column for column in columns if not _are_numbers(column) and column not in ids]
    named = [columns[headings.index(name)] for name in _NAME_HEADINGS if name in headings]
    texts = [column for column in named if column in texts][:1] or texts
    if len(texts) != 1:
        raise FmxError(f"cannot tell which column of {path} holds the names; head it 'name', and quote any commas")
    if "" in texts[0]:
        raise FmxError(f"{path}, line {rows[texts[0].index('')].line}: the class has no name")
    numbers = [column for column in columns if _are_numbers(column)]
    keys = [column for column in numbers if _counts_classes(column)] or numbers[:1] or [list(numbered(len(rows)))]
    readings = [_in_number_order(column, texts[0], str(path)) for column in keys]
    if any(each.labels != readings[0].labels for each in readings):
        raise FmxError(f"two columns of {path} number the classes, in different orders; delete one")
    return _with_aliases(readings[0], _in_number_order(keys[0], ids[0], "").labels) if ids else readings[0]


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(whole_number(cell) is not None for cell in cells)


def _counts_classes(keys: Sequence[str]) -> bool:
    numbers = {whole_number(key) for key in keys}
    return any(numbers == set(range(first, first + len(keys))) for first in (0, 1))


def _in_number_order(keys: Sequence[str], names: Sequence[str], source: str) -> ClassNames:
    """The numbers become aliases, so that data which is numbered the same way needs no guess."""
    if not _counts_classes(keys):
        raise FmxError(f"{source} must number its classes from 0 or 1, with no gap or repeat; it has {some(keys)}")
    ordered = sorted((whole_number(key), name) for key, name in zip(keys, names, strict=True))
    aliases = {str(number): index for index, (number, _) in enumerate(ordered)}
    return ClassNames(tuple(name for _, name in ordered), aliases)


def _with_aliases(names: ClassNames, others: Sequence[str]) -> ClassNames:
    return ClassNames(names.labels, names.aliases | {other: index for index, other in enumerate(others)})
