"""Reading checkpoints as people save them, and writing ones that describe themselves."""

import io
import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fmx.core.card import CARD_KEY, Card, parse_card
from fmx.core.errors import FmxError, first_line, some
from fmx.core.files import StrPath, existing_file, write_atomically

BUNDLED_CHECKPOINT = Path(__file__).parent / "bundled" / "googlenet.safetensors"

Weights = dict[str, Tensor]

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "model.", "_orig_mod.")


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    card: Card | None = None
    module: nn.Module | None = None  # only from a trusted pickle of a whole model


def read_checkpoint(path: StrPath, trust_pickle: bool = False) -> Checkpoint:
    with existing_file(path, "checkpoint").open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as archive:
                content: Any = {"state_dict": safetensors.torch.load_file(path), **(archive.metadata() or {})}
        else:
            with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
                content = torch.load(file, map_location="cpu", weights_only=not trust_pickle)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise FmxError(
                f"{path} holds pickled objects ({found[1]}), which can run code when loaded. Save weights only, with "
                "torch.save(model.state_dict(), PATH), or pass --trust-pickle if you trust the file"
            ) from error
        if trust_pickle and isinstance(error, ImportError | AttributeError):
            raise FmxError(f"{path} needs its classes ({first_line(error)}); pass --arch FILE.py:CLASS") from error
        cause = "" if isinstance(error, pickle.UnpicklingError) else f": {first_line(error)}"
        raise FmxError(f"{path} is not a PyTorch or safetensors checkpoint, or is damaged{cause}") from error
    try:
        card = parse_card(content[CARD_KEY]) if isinstance(content, Mapping) and CARD_KEY in content else None
    except FmxError as error:
        raise FmxError(f"cannot use {path}: {error}") from error
    while isinstance(content, Mapping):
        nested = [content[key] for key in _NESTING_KEYS if isinstance(content.get(key), Mapping | nn.Module)]
        if not nested:
            break
        content = nested[0]
    if isinstance(content, nn.Module):
        return Checkpoint(dict(content.state_dict()), card, content)
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise FmxError(f"{path} holds no state dict, at its top or under any of {some(_NESTING_KEYS)}")
    return Checkpoint(dict(content), card)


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


def find_weight(weights: Weights, key: str) -> Tensor | None:
    """Look a key up under whatever wrappers' prefixes the checkpoint has."""
    return next((variant[key] for variant in _unwrapped(weights) if key in variant), None)


def load_strictly(module: nn.Module, weights: Weights, ignore: tuple[str, ...] = ()) -> None:
    """Load every weight, dropping a prefix only where that makes the keys match. `ignore` lists key prefixes."""
    expected = module.state_dict()
    best = max(_unwrapped(weights), key=lambda variant: len(variant.keys() & expected.keys()))
    best = {key: value for key, value in best.items() if not key.startswith(ignore)}
    # Old checkpoints lack these counters, and inference does not read them.
    best = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")} | best
    problems = {
        "missing keys": [key for key in expected if key not in best],
        "unexpected keys": [key for key in best if key not in expected],
        "wrong shapes": [
            f"{key} is {tuple(best[key].shape)}, not {tuple(value.shape)}"
            for key, value in expected.items()
            if key in best and not nn.parameter.is_lazy(value) and best[key].shape != value.shape
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{kind}: {some(keys, 3)}" for kind, keys in problems.items() if keys)
        raise FmxError(f"the checkpoint does not fit {type(module).__name__} ({details}); check --arch")
    module.load_state_dict(best)


def _unwrapped(weights: Weights) -> list[Weights]:
    variants = [weights]
    while prefix := next((p for p in _PREFIXES if all(key.startswith(p) for key in variants[-1])), None):
        variants.append({key.removeprefix(prefix): value for key, value in variants[-1].items()})
    # torch.compile also marks submodules that were compiled on their own.
    return variants + [{key.replace("_orig_mod.", ""): value for key, value in v.items()} for v in variants]
