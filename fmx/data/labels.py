"""Class names: reading them from files, and matching a data set's names to a model's."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from fmx.core.card import Card
from fmx.core.errors import FmxError, some
from fmx.core.files import StrPath, existing_file

FASHION_MNIST = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip

Labels = Sequence[str] | StrPath


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FmxError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise FmxError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def read_labels(labels: Labels) -> tuple[str, ...]:
    """Take names as they are, or from a file: a JSON list, a CSV file, or text with one name per line."""
    if isinstance(labels, Sequence) and not isinstance(labels, str):
        return tuple(map(str, labels))
    path = existing_file(labels, "labels file")
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            return msgspec.json.decode(text, type=tuple[str, ...])
        except msgspec.DecodeError as error:
            raise FmxError(f"{path} must hold a JSON list of names: {error}") from error
    names = [line.strip() for line in text.split("\n") if line.strip()]
    if path.suffix.lower() == ".csv":
        names = _names_in_table(read_table(path), names)
    if not names:
        raise FmxError(f"{path} has no labels; write one name per line")
    return tuple(names)


def _names_in_table(table: list[list[str]], lines: list[str]) -> list[str]:
    """Read one column of names, or names beside their indices. Otherwise the commas are part of the names."""
    rows = [[cell for cell in row if cell] for row in table]
    if all(len(row) == 1 for row in rows):
        return [row[0] for row in rows]
    for body in (rows, rows[1:]):  # without and with a heading
        for column in (0, 1):
            indexed = {row[column]: row[1 - column] for row in body if len(row) == 2}
            if body and indexed.keys() == set(numbered(len(body))):
                return [indexed[index] for index in numbered(len(body))]
    return lines


def check_label_count(labels: Sequence[str], classes: int) -> None:
    if len(labels) != classes:
        raise FmxError(f"there are {len(labels)} labels, but the model has {classes} classes; give one per class")


def read_table(path: Path) -> list[list[str]]:
    """Read a CSV file's non-empty rows, with whichever of comma, semicolon and tab splits most of them."""
    text = read_text(path)

    def rows(delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [cells for row in reader if any(cells := [cell.strip() for cell in row])]

    try:
        return max(map(rows, "\t;,"), key=lambda table: sum(len(row) > 1 for row in table))
    except csv.Error as error:
        raise FmxError(f"cannot read {path}: {error}") from error


def simplified(name: str) -> str:
    """Drop case and punctuation, since a folder cannot be named `T-shirt/top`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def match_classes(names: Sequence[str], card: Card) -> list[int]:
    """Return the model's class index for each of a data set's class names."""
    exact: dict[str, set[int]] = defaultdict(set)
    loose: dict[str, set[int]] = defaultdict(set)
    synonyms: dict[str, set[int]] = defaultdict(set)
    for label, index in [*((label, index) for index, label in enumerate(card.labels)), *card.aliases.items()]:
        exact[label].add(index)
        loose[simplified(label)].add(index)
        for synonym in label.split(","):
            synonyms[simplified(synonym)].add(index)

    def candidates(name: str) -> set[int]:
        key = simplified(name)
        found = exact.get(name) or (key and not name.startswith("-") and (loose.get(key) or synonyms.get(key)))
        return found or set()

    matches = [candidates(name) for name in names]
    if not all(matches) and all(re.fullmatch(r"\d{1,9}(\.0)?", name) for name in names):
        matches = [{int(float(name))} & set(range(len(card.labels))) for name in names]
    if unknown := [name for name, match in zip(names, matches, strict=True) if not match]:
        raise FmxError(
            f"the data's classes {some(unknown)} are not among the model's {len(card.labels)} labels "
            f"({some(card.labels)}); name classes as the model does, or by index"
        )
    if ambiguous := [name for name, match in zip(names, matches, strict=True) if len(match) > 1]:
        raise FmxError(f"{some(ambiguous)} could mean more than one of the model's labels; name classes by index")
    return [min(match) for match in matches]
