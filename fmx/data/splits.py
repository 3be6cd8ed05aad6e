"""Telling a data set's training, validation and test parts apart, by their names."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from fmx.core.errors import FmxError, some

Split = Literal["train", "val", "test"]
Folders = tuple[str, ...]  # from the data folder down to a picture

_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k", "eval", "evaluation", "holdout"), "test"),
}


def split_of(name: str) -> Split | None:
    """Return the split that a word in the name stands for, as in `seg_train`, `PublicTest` or `testset`."""
    words = re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {_WORDS.get(re.sub(r"(set|data|images|imgs|labels)$", "", word.lower())) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


def is_split_word(name: str) -> bool:
    return name.lower() in _WORDS


def split_depth(folders: Collection[Folders], source: object = None) -> int | None:
    """Return the level whose folders are splits, if one is. A class may be called `train` or `test tube` too.

    Give the `source` if the folders would otherwise be taken as classes: any that could be either are then refused.
    """
    for depth in range(max(map(len, folders), default=0)):
        children: dict[str, set[str]] = defaultdict(set)
        for path in (path for path in folders if len(path) > depth):
            children[path[depth]].update(path[depth + 1 : depth + 2])
        named = {name: split for name in children if (split := split_of(name))}
        plain = {split for name, split in named.items() if is_split_word(name)}
        nested = {split for name, split in named.items() if children[name]}
        is_whole = len(named) == len(children)
        is_top = len({path[:depth] for path in folders}) == 1
        if is_whole and (len(set(named.values())) > 1 or (is_top and (len(named) == 1 or nested))):
            return depth
        if is_top and (len(nested) > 1 or ("train" in plain and len(plain) > 1)):
            return depth
        if source and is_top and len(children) > 1:
            _check_not_splits(children, named, source)
    return None


def _check_not_splits(children: dict[str, set[str]], named: Collection[str], source: object) -> None:
    """Refuse folders that each hold what look like class folders, unless those are splits."""
    holders = {name: inside for name, inside in children.items() if sum(not split_of(each) for each in inside) > 1}
    first, *others = holders.values() or [set()]
    if set(named) & holders.keys() or (others and all(len(first & other) > 1 for other in others)):
        raise FmxError(
            f"in {source}, {some(sorted(children))} could be classes, or splits of the classes {some(sorted(first))}; "
            "name splits train, val and test, or point --data at one, or list the classes in a labels.csv"
        )
