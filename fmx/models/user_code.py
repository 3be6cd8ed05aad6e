"""Running a user's own model definition: `FILE.py:CALLABLE` or `package.module:CALLABLE`."""

import importlib
import inspect
import itertools
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from fmx.core.errors import FmxError, first_line
from fmx.core.files import existing_file
from fmx.models.builders import Built, own_module
from fmx.models.checkpoints import Checkpoint
from fmx.models.weights import input_channels, layer_weights, load_strictly

_CLASS_ARGUMENTS = ("num_classes", "n_classes", "classes", "num_labels")
_CHANNEL_ARGUMENTS = ("in_channels", "in_chans", "num_channels")


class _Configuration(dict[str, Any]):
    """Lightning saves a dict, whether the constructor read its settings by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def is_user_code(arch: str) -> bool:
    return ":" in arch and not arch.startswith(("torchvision:", "timm:"))


@contextmanager
def definitions(arch: str) -> Iterator[dict[str, Any]]:
    """Yield the file's names. Meanwhile its own imports work, and a pickle finds its classes, also in `__main__`."""
    location = arch.rpartition(":")[0]
    is_file = location.endswith(".py")
    folder = existing_file(location, "architecture file").resolve().parent if is_file else Path.cwd()
    try:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            names = runpy.run_path(location) if is_file else vars(importlib.import_module(location))
            classes = {name: value for name, value in names.items() if isinstance(value, type)}
            with mock.patch.dict(vars(sys.modules["__main__"]), classes):
                yield names
    except FmxError:
        raise
    except (Exception, SystemExit) as error:
        raise FmxError(f"cannot build {arch}: {type(error).__name__}: {first_line(error)}") from error


def from_user_code(arch: str, names: dict[str, Any], checkpoint: Checkpoint | None) -> Built:
    location, _, name = arch.rpartition(":")
    if name not in names:
        raise FmxError(f"{location} has no {name!r}")
    factory, mismatches = names[name], []
    for arguments in _argument_guesses(factory, checkpoint) if checkpoint else [{}]:
        module = factory if isinstance(factory, nn.Module) else factory(**arguments)
        if not isinstance(module, nn.Module):
            raise FmxError(f"{arch} returned {type(module).__name__}, not a torch.nn.Module")
        try:
            if checkpoint:
                load_strictly(module, checkpoint.weights)
            return own_module(module)
        except FmxError as error:
            mismatches.append(error)
    raise mismatches[0]


def without_folders(arch: str) -> str:
    location, _, name = arch.rpartition(":")
    return f"{Path(location).name}:{name}" if location.endswith(".py") else arch


def _argument_guesses(factory: Callable[..., object], checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Return the arguments to try: those that Lightning saved, and class and channel counts.

    safetensors sorts its keys, so the last layer need not be the head.
    """
    parameters, weights = inspect.signature(factory).parameters, checkpoint.weights
    saved = checkpoint.settings.get("hyper_parameters", {})
    if (whole := checkpoint.settings.get("hparams_name", "")) in parameters and whole != "kwargs":
        return [{whole: _Configuration(saved)}]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    saved = {name: value for name, value in saved.items() if takes_any or name in parameters}
    widths = [len(weight) for rank in (4, 2) for weight in layer_weights(weights, rank)]
    classes = list(dict.fromkeys([*widths[-1:], *sorted(widths)]))[:6]
    channels = list(dict.fromkeys([input_channels(weights) or 1, 1, 3]))
    choices = dict.fromkeys(_CLASS_ARGUMENTS, classes) | dict.fromkeys(_CHANNEL_ARGUMENTS, channels)
    choices = {name: values for name, values in choices.items() if name in parameters.keys() - saved and values}
    return [saved | dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
