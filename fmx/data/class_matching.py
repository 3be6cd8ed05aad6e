"""Which of a model's labels each of a data set's classes is."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

from fmx.core.card import Card
from fmx.core.errors import FmxError, some
from fmx.core.progress import log
from fmx.data.labels import FASHION_MNIST, numbered, whole_number

# Only between letters or digits: the marks of C++, A- and -1 belong to their names.
_SEPARATORS = re.compile(r"(?<=[^\W_])[\s_\-/\\.,:'\u2019&]+(?=[^\W_])")


def folded(name: str) -> str:
    """Return what all letter cases and Unicode forms of a name have in common."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def simplified(name: str) -> str:
    """Also drop the separators between words, since a folder cannot be named `T-shirt/top`. 1.5 stays apart from 15."""

    def joint(found: re.Match[str]) -> str:
        return "." if (found.string[found.start() - 1] + found.string[found.end()]).isdecimal() else ""

    return _SEPARATORS.sub(joint, folded(name))


def are_garments(labels: Sequence[str]) -> bool:
    """Say whether these are Fashion-MNIST's classes, however a few of them are spelled."""
    shared = {*map(simplified, labels)} & {*map(simplified, FASHION_MNIST)}
    return len(labels) == len(FASHION_MNIST) and len(shared) >= 6


def distinct_classes(names: Sequence[str]) -> tuple[str, ...]:
    """Return one name for each class, for a model that has no labels yet."""
    spellings: dict[object, list[str]] = defaultdict(list)
    for name in names:
        spellings[folded(name) if whole_number(name) is None else whole_number(name)].append(name)
    for same in (each for each in spellings.values() if len(each) > 1):
        if len(same[0]) == 1 and same[0].isalpha() and same[0].swapcase() in same:
            raise FmxError(f"{some(same)} could be one class or two letters; list the classes with --labels")
        log.info(f"{some(same)} count as one class")
    return tuple(same[0] for same in spellings.values())


def class_readings(names: Sequence[str], card: Card) -> list[list[int]]:
    """Return the model's index for each name: in one way, or in two if numbers could count from 0 or from 1."""
    numbers = [number for name in names if (number := whole_number(name)) is not None]
    if len(numbers) == len(names) and names:
        return _number_readings(names, numbers, card)
    find = label_finder(card)
    return [_checked(names, [find(name) for name in names], card)]


def label_finder(card: Card) -> Callable[[str], set[int]]:
    """Return a function that gives the labels which a name could mean, under the strictest rule that finds any."""
    known = [*((label, index) for index, label in enumerate(card.labels)), *card.aliases.items()]
    synonyms = [(synonym, index) for label, index in known for synonym in label.split(",")]
    rules: list[tuple[Callable[[str], str], dict[str, set[int]]]] = []
    for key, entries in ((_composed, known), (folded, known), (simplified, known), (simplified, synonyms)):
        rules.append((key, defaultdict(set)))
        for label, index in entries:
            rules[-1][1][key(label)].add(index)
    return lambda name: next((found for key, table in rules if (found := table.get(key(name)))), set())


def tag_indices(names: Sequence[str], card: Card) -> list[list[int]]:
    """Return the tags in each name. One that is no label itself may list several, as in `a|b` or `a b`."""
    find = label_finder(card)

    def tags(name: str) -> list[str]:
        parts = [name] if find(name) else re.split(r"[|;,]" if re.search(r"[|;,]", name) else r"\s", name.strip("[]"))
        return [tag for part in parts if (tag := part if find(part) else part.strip(" '\""))]

    listed = [tags(name) for name in names]
    every = sorted({tag for each in listed for tag in each})
    index = dict(zip(every, only_reading(every, class_readings(every, card), card), strict=True))
    return [[index[tag] for tag in each] for each in listed]


def only_reading(names: Sequence[str], readings: list[list[int]], card: Card) -> list[int]:
    if len(readings) > 1:
        from_zero, from_one = (card.labels[reading[0]] for reading in readings)
        raise FmxError(
            f"the data's class {names[0]!r} is {from_zero!r} if its numbers count from 0, and {from_one!r} if from 1; "
            "pass --labels with a number and a name on each line"
        )
    return readings[0]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _number_readings(names: Sequence[str], numbers: list[int], card: Card) -> list[list[int]]:
    """A number is the label that is that number. Only a model with no such label takes numbers as positions."""
    labels = {} if card.labels == numbered(len(card.labels)) else {label: n for n, label in enumerate(card.labels)}
    by_value: dict[int | None, set[int]] = defaultdict(set)
    for label, index in (labels if any(whole_number(each) in numbers for each in labels) else card.aliases).items():
        by_value[whole_number(label)].add(index)
    if any(number in by_value for number in numbers):
        matches = [{labels[name]} if name in labels else by_value[n] for name, n in zip(names, numbers, strict=True)]
        return [_checked(names, matches, card)]
    count = len(card.labels)
    starts = [start for start in (0, 1) if start <= min(numbers) and max(numbers) < start + count]
    if not starts:
        _checked(names, [{number} & set(range(count)) for number in numbers], card)
    return [[number - start for number in numbers] for start in (starts if labels else starts[:1])]


def _checked(names: Sequence[str], matches: list[set[int]], card: Card) -> list[int]:
    if unknown := [name for name, match in zip(names, matches, strict=True) if not match]:
        raise FmxError(
            f"the data's classes {some(unknown)} are not among the model's {len(card.labels)} labels "
            f"({some(card.labels)}); name classes as the model does, or pass its names with --labels"
        )
    first_names: dict[int, str] = {}
    for name, match in zip(names, matches, strict=True):
        if len(match) > 1:
            meanings = " or ".join(f"{card.labels[index]!r} (class {index})" for index in sorted(match)[:3])
            raise FmxError(f"the data's class {name!r} could mean more than one label: {meanings}; rename it")
        other = first_names.setdefault(min(match), name)
        if folded(other) != folded(name) and simplified(other) == simplified(name):
            raise FmxError(
                f"{other!r} and {name!r} could be two classes, or both {card.labels[min(match)]!r}; rename one"
            )
    return [min(match) for match in matches]
