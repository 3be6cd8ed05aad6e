"""Reading checkpoints as people save them, and writing ones that describe themselves."""

import io
import json
import pickle
import re
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fmx.core.card import CARD_KEY, Card, parse_card
from fmx.core.errors import FmxError, first_line, some
from fmx.core.files import ARTIFACTS, StrPath, existing_file, write_atomically
from fmx.core.progress import log
from fmx.models.programs import load_program
from fmx.models.saved_settings import Settings, saved_settings
from fmx.models.weights import Weights, is_averaged

BUNDLED_CHECKPOINT = Path(__file__).parent / "bundled" / "googlenet.safetensors"
DEFAULT_CHECKPOINT = ARTIFACTS / "model.pth"

_USUAL_PLACES = ("", "state_dict", "model_state_dict", "model", "net")
# Types that only hold data, so loading them runs no code of the file's choosing.
_PLAIN_DATA: list[Any] = [
    Namespace, PosixPath, np.ndarray, np.dtype, np.float32(0).__reduce__()[0], np.zeros(0).__reduce__()[0],
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8", "?", "U")),
]  # fmt: skip


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    card: Card | None = None
    module: nn.Module | None = None  # only from a trusted file that holds a whole model
    settings: Settings = field(default_factory=dict)


def read_checkpoint(path: StrPath, trust_pickle: bool = False, place: str | None = None) -> Checkpoint:
    """`place` is the key or the prefix of the weights to take, where there are several sets."""
    content = _load(existing_file(path, "checkpoint"), trust_pickle)
    try:
        card = parse_card(content[CARD_KEY]) if isinstance(content, Mapping) and CARD_KEY in content else None
    except FmxError as error:
        raise FmxError(f"cannot use {path}: {error}") from error
    places, settings = dict(_networks(content)), saved_settings(content)
    if not places:
        raise FmxError(f"{path} holds no state dict; save one with torch.save(model.state_dict(), PATH)")
    network = places[place if place is not None and place in places else _chosen_place(list(places), settings, path)]
    if isinstance(network, nn.Module):
        return Checkpoint(dict(network.state_dict()), card, network, settings)
    # torch.compile marks whole networks, and submodules that were compiled on their own.
    weights = {key.replace("_orig_mod.", ""): value for key, value in network.items()}
    if place is not None and place not in places:
        weights = {key: value for key, value in weights.items() if key.startswith(f"{place.rstrip('.')}.")}
        if not weights:
            raise FmxError(f"{path} has no weights under {place!r}; it has {some([*filter(None, places), *network])}")
    return Checkpoint(weights, card, None, settings)


def write_checkpoint(path: StrPath, weights: Weights, card: Card, **extra: object) -> None:
    """Write safetensors if the name asks for it, else a `torch.save` file that loads with weights only."""
    weights = {key: value.detach().cpu().contiguous() for key, value in weights.items()}
    if Path(path).suffix == ".safetensors":
        content = safetensors.torch.save(weights, {CARD_KEY: card.to_json()})
    else:
        buffer = io.BytesIO()
        torch.save({"state_dict": weights, CARD_KEY: card.to_json(), **extra}, buffer)
        content = buffer.getvalue()
    write_atomically(path, content)


def _load(path: Path, trust_pickle: bool) -> Any:
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if file.read(9)[8:] == b"{":
                return _load_safetensors(path)
            members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
            file.seek(0)
            if program := load_program(file, members, trust_pickle):
                return program
            unknown = [each for each in _PLAIN_DATA if each not in torch.serialization.get_safe_globals()]
            with torch.serialization.safe_globals(unknown):
                return torch.load(file, map_location="cpu", weights_only=not trust_pickle)
    except FmxError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (
            found := re.search(r"(?:GLOBAL|but got) (<.*?>|\S+)", str(error))
        ):
            raise FmxError(
                f"{path} holds pickled objects ({found[1]}), which can run code when loaded. Save weights only, with "
                "torch.save(model.state_dict(), PATH), or pass --trust-pickle if you trust the file"
            ) from error
        if trust_pickle and isinstance(error, ImportError | AttributeError):
            raise FmxError(f"{path} needs its classes ({first_line(error)}); pass --arch FILE.py:CLASS") from error
        if path.suffix == ".onnx":
            raise FmxError(f"{path} is exported already; pass it to the other commands with -m") from error
        cause = "" if isinstance(error, pickle.UnpicklingError) else f": {first_line(error)}"
        raise FmxError(f"{path} is not a PyTorch or safetensors checkpoint, or is damaged{cause}") from error


def _load_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as archive:
        metadata: dict[str, Any] = archive.metadata() or {}
    for key in metadata.keys() - {CARD_KEY}:
        with suppress(ValueError):  # its metadata is all text, so lists and numbers are stored as JSON
            metadata[key] = json.loads(metadata[key])
    return metadata | {"state_dict": safetensors.torch.load_file(path)}


def _networks(content: object, name: str = "") -> Iterator[tuple[str, Weights | nn.Module]]:
    """Yield each module or state dict, with the keys that lead to it."""
    if isinstance(content, nn.DataParallel):
        yield name, content.module
    elif isinstance(content, nn.Module):
        yield name, content
    elif isinstance(content, Mapping) and all(isinstance(key, str) for key in content):
        tensors = {key: value for key, value in content.items() if isinstance(value, Tensor)}
        is_pure = len(tensors) == len(content)
        if tensors and (is_pure or any(key.endswith(".weight") for key in tensors)):
            yield name, tensors
        for key in (key for key in content if not re.search("optim|sched|scaler|rng|callbacks|loops", key)):
            yield from _networks(content[key], f"{name}.{key}".lstrip("."))


def _chosen_place(names: list[str], settings: Settings, path: StrPath) -> str:
    """timm, torchvision and Ultralytics load the averaged weights. MMEngine has swapped them into `state_dict`."""
    averaged = [] if "meta" in settings else [name for name in names if is_averaged(name)]
    usual = [name for place in _USUAL_PLACES for name in names if name == place or name.endswith(f".{place}")]
    if averaged and len(names) > 1:
        others = [name for name in names if name != averaged[0]]
        log.info(
            f"using the averaged (EMA) weights under {averaged[0]!r}; for the plain ones, pass --weights {others[0]}"
        )
    if not averaged and len(names) > 1 and not any(name in _USUAL_PLACES for name in usual):
        raise FmxError(f"{path} holds weights under each of {some(names)}; choose one with --weights")
    return (averaged or usual or names)[0]
