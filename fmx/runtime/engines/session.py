"""A model on one device: batches in, outputs out."""

import numpy as np
import onnxruntime as ort

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.machine import usable_cpus
from fmx.core.progress import log
from fmx.runtime.engines.bound_buffers import BoundBuffers, padded
from fmx.runtime.engines.providers import GPU_BATCHES, PROVIDERS, DeviceError, open_session
from fmx.runtime.model_file import ModelFile, ort_message


class Session:
    """Safe to call from several threads. `exact` turns off the GPU's reduced-precision FP32."""

    def __init__(
        self, model: ModelFile, device: str, threads: int | None = None, nhwc: bool | None = None, exact: bool = False
    ) -> None:
        self.model, self.device, self.provider = model, device, PROVIDERS[device]
        self.threads = threads or usable_cpus()
        self.nhwc = bool(model.card and model.card.precision == "fp16") if nhwc is None else nhwc
        self._largest = model.fixed_batch or (None if device == "cpu" else GPU_BATCHES[-1])
        self.buffers: BoundBuffers | None = None
        if device == "cpu":
            spare = model.spare_sessions.pop(self.threads, None)
            self._session = spare or open_session(model, device, model.session_options(self.threads))
        else:
            self._open_gpu(exact, graphs=device == "cuda")

    def run(self, batch: np.ndarray) -> np.ndarray:
        if self._largest and len(batch) > self._largest:
            starts = range(0, len(batch), self._largest)
            return np.concatenate([self.run(batch[start : start + self._largest]) for start in starts])
        batch = np.ascontiguousarray(batch, np.float32)
        try:
            if self.buffers:
                return self.buffers.run(batch)
            return _run_plainly(self._session, self.model, batch)
        except Exception as error:
            raise FmxError(f"{self.model.path} failed on {self.device}: {ort_message(error)}") from error

    def warm_up(self, largest_batch: int) -> None:
        """Prepare every padded size up to the one that holds `largest_batch`."""
        sizes = [size for size in GPU_BATCHES if size < largest_batch] if self.buffers else []
        for size in (*sizes, largest_batch):
            self.run(self.model.random_batch(size))

    def _open_gpu(self, exact: bool, graphs: bool) -> None:
        model, shape = self.model, [size for size in self.model.declared_output if isinstance(size, int)]
        can_bind = bool(shape) and len(shape) == len(model.declared_output)
        options = model.session_options(self.threads)
        try:
            self._session = open_session(model, self.device, options, self.nhwc, exact, graphs and can_bind)
            sizes = (model.fixed_batch,) if model.fixed_batch else GPU_BATCHES
            self.buffers = BoundBuffers(self._session, model, shape, sizes, "cuda") if can_bind else None
            self.warm_up(1)  # cuDNN loads only now
        except FmxError as error:
            if graphs:  # CUDA graphs are refused when any node stays on the CPU
                return self._open_gpu(exact, graphs=False)
            if isinstance(error, DeviceError):
                raise
            raise DeviceError(self.device, ort_message(error.__cause__ or error), "see fmx doctor") from error


def _run_plainly(session: ort.InferenceSession, model: ModelFile, batch: np.ndarray) -> np.ndarray:
    feed = {model.input_name: padded(batch, model.fixed_batch or len(batch))}
    output: np.ndarray = session.run([model.output_name], feed)[0]
    return output[: len(batch)]


def open_file(path: StrPath | None, device: str = "auto", threads: int | None = None) -> ModelFile:
    """Load a model file that is about to be opened on this device."""
    on_cpu = device == "cpu" or (device == "auto" and not _has_gpu_wheel())
    return ModelFile(path, cpu_threads=max(1, threads or usable_cpus()) if on_cpu else 0)


def open_device(model: ModelFile, device: str = "auto", threads: int | None = None, exact: bool = False) -> Session:
    """Open a session. A named device is binding; only `auto` falls back, and says so."""
    if device != "auto" and device not in PROVIDERS:
        raise FmxError(f"unknown device {device!r}; choose auto, {', '.join(PROVIDERS)}")
    if threads is not None and threads < 1:
        raise FmxError(f"threads must be at least 1, not {threads}")
    for gpu in _gpus_to_try(model) if device == "auto" else ():
        try:
            return Session(model, gpu, threads, exact=exact)
        except DeviceError as error:
            log.warning(f"falling back, as fmx {error}")
    return Session(model, "cpu" if device == "auto" else device, threads, exact=exact)


def _gpus_to_try(model: ModelFile) -> tuple[str, ...]:
    card = model.card
    if card and card.target == "tensorrt":
        return ("tensorrt",) if card.precision == "int8" else ("tensorrt", "cuda")
    if card and card.target == "cuda":
        return ("cuda",)
    # CUDA has no INT8 convolution, and a TensorRT engine takes minutes to build.
    return ("cuda",) if _has_gpu_wheel() and not (card and card.precision == "int8") else ()


def _has_gpu_wheel() -> bool:
    return PROVIDERS["cuda"] in ort.get_available_providers()
