"""The interface of an engine: a model on one device, with batches in and outputs out."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fmx.core.errors import FmxError
from fmx.core.machine import usable_cpus
from fmx.runtime.model_file import ModelFile

GPU_DEVICES = ("cuda", "tensorrt")
GPU_BATCHES = (1, 4, 16, 64, 256)


class DeviceError(FmxError):
    """A device cannot run the model."""

    def __init__(self, device: str, cause: str, cure: str) -> None:
        super().__init__(f"cannot use {device}: {cause}; {cure}")


class Kernel(NamedTuple):
    """One step of a run, as the engine reports it."""

    name: str  # a layer's, or one of its aliases
    kind: str
    ms: float
    is_float: bool
    elsewhere: str = ""  # where it ran, if not on the session's device


class Session(ABC):
    """Safe to call from several threads. `exact` turns off any reduced precision that the device would choose."""

    provider: str
    runs_callers_in_parallel = True

    def __init__(
        self, model: ModelFile, device: str, threads: int | None = None, nhwc: bool | None = None, exact: bool = False
    ) -> None:
        self.model, self.device, self.exact = model, device, exact
        self.threads = threads or usable_cpus()
        self.nhwc = bool(model.card and model.card.precision == "fp16") if nhwc is None else nhwc
        self._is_classifier = bool(model.card and model.card.preprocessing and model.card.labels)
        self._is_forked = False
        self._native = self._open()
        _OPEN_SESSIONS.add(self)

    @abstractmethod
    def _open(self) -> Any:
        """Return the engine's own object for the model."""

    @abstractmethod
    def _run(self, batch: np.ndarray) -> Sequence[np.ndarray]:
        """Run a batch that the file accepts as it is, and return each of the model's `outputs`."""

    @abstractmethod
    def kernels(self, batch: np.ndarray) -> list[Kernel]:
        """Return the median time of each kernel on this batch, in the order that they run."""

    def uploader(self, batch: np.ndarray) -> Callable[[], None] | None:
        """Return what copies the batch to the device, for the profiler; None if it is read where it lies."""
        return None

    def _reopen_after_fork(self) -> Any:
        raise FmxError(f"a model on {self.device} does not survive a fork; make the Classifier in the child process")

    @property
    def is_gpu(self) -> bool:
        return self.device in GPU_DEVICES

    def run(self, batch: np.ndarray) -> np.ndarray:
        """Return the float32 scores. A classifier's are one row for each picture."""
        outputs = self.run_all(batch)
        return outputs[:, :-1] if self.model.unknown else outputs

    def run_all(self, batch: np.ndarray) -> np.ndarray:
        """As `run`, with a last column for the `unknown` output of a calibrated file."""
        largest = self.model.fixed_batch or (GPU_BATCHES[-1] if self.is_gpu else None)
        if largest and len(batch) > largest:
            return np.concatenate([self.run_all(batch[at : at + largest]) for at in range(0, len(batch), largest)])
        if self._is_forked:
            self._native, self._is_forked = self._reopen_after_fork(), False
        fed = self._as_fed(batch)
        outputs = [each.astype(np.float32, copy=False) for each in self._run(fed)]
        if self._is_classifier:
            outputs = [each.reshape(len(fed), -1) for each in outputs]
        return (outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=1))[: len(batch)]

    def warm_up(self, largest_batch: int) -> None:
        """Prepare every padded size up to the one that holds `largest_batch`."""
        smaller = [size for size in GPU_BATCHES if size < largest_batch] if self.is_gpu else []
        for size in (*smaller, largest_batch):
            self.run(random_batch(self.model, size))

    def _as_fed(self, batch: np.ndarray) -> np.ndarray:
        dtype = self.model.input.dtype
        if dtype == "uint8":
            batch = np.round(batch).clip(0, 255)
        return padded(np.ascontiguousarray(batch, dtype), self.model.fixed_batch or len(batch))


def padded(batch: np.ndarray, size: int) -> np.ndarray:
    if len(batch) == size:
        return batch
    return np.concatenate([batch, np.zeros((size - len(batch), *batch.shape[1:]), batch.dtype)])


def random_batch(model: ModelFile, size: int) -> np.ndarray:
    return np.random.default_rng(size).random((size, *model.input_shape), np.float32)


_OPEN_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _abandon_inherited_sessions() -> None:
    """A child has none of its parent's threads. Freeing a session would wait for them for ever, so it is leaked."""
    for session in _OPEN_SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._native))
        session._is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited_sessions)
