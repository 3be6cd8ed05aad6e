"""Running a model on a GPU at a few batch sizes, through buffers of fixed address and shape, as CUDA graphs need."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort

from fmx.core.progress import log
from fmx.runtime.engines.onnx_runtime.providers import ort_message
from fmx.runtime.engines.session import padded
from fmx.runtime.model_file import ModelFile

_WARM_UP_RUNS = 3  # ONNX Runtime captures a CUDA graph only after plain runs
# A graph belongs to the thread that captured it, and a CUDA call from any other thread of the process spoils a capture.
GPU_THREAD = ThreadPoolExecutor(1, "fmx-gpu")

Open = Callable[[int, bool], ort.InferenceSession]  # for that batch size, with or without CUDA graphs


class GpuRunner:
    """Each size has a session of its own.

    A convolution plans again whenever its batch size changes. TensorRT builds an engine for the shape that it meets,
    with no profile to declare for the parts around a node that it lacks, and with the memory for that size alone.
    """

    def __init__(self, model: ModelFile, open_session: Open, sizes: Sequence[int], memory: str, graphs: bool) -> None:
        self._model, self._open, self._sizes, self._memory = model, open_session, sizes, memory
        self._can_bind = len(model.output.shape) > 1 and None not in model.output.shape[1:]
        self._graphs = graphs and self._can_bind
        self._slots: dict[int, _Slot] = {}

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        """Run at most the largest size. Copying the results back waits for the device."""
        return [each[: len(batch)] for each in GPU_THREAD.submit(self._run, self._padded(batch)).result()]

    def upload(self, batch: np.ndarray) -> None:
        """Only copy the batch to the device, so that the profiler can time that step."""
        fed = self._padded(batch)
        GPU_THREAD.submit(lambda: self._slot(fed).upload(fed)).result()

    def _padded(self, batch: np.ndarray) -> np.ndarray:
        return padded(batch, next(size for size in self._sizes if size >= len(batch)))

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        if self._graphs and len(batch) not in self._slots and _is_shared_with_torch():
            self._go_without_graphs("PyTorch uses the GPU in this process, and could spoil their capture")
        try:
            return self._slot(batch).run(batch)
        except Exception as error:  # a node on the CPU rules graphs out, and a spoilt capture ruins its session
            if not self._graphs:
                raise
            self._graphs = False
            self._slots.clear()
            outputs = self._slot(batch).run(batch)
            self._go_without_graphs(ort_message(error.__cause__ or error))
            return outputs

    def _go_without_graphs(self, cause: str) -> None:
        self._graphs = False
        log.warning(f"{self._model.path} runs without CUDA graphs, which is slower: {cause}")

    def _slot(self, batch: np.ndarray) -> "_Slot":
        if len(batch) not in self._slots:
            session = self._open(len(batch), self._graphs)
            self._slots[len(batch)] = (
                _BoundSlot(session, self._model, batch, self._memory) if self._can_bind else _Slot(session, self._model)
            )
        return self._slots[len(batch)]


class _Slot:
    def __init__(self, session: ort.InferenceSession, model: ModelFile) -> None:
        self._session, self._model = session, model

    def upload(self, batch: np.ndarray) -> None:
        """With no buffers, the copy is part of the run."""

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        return self._session.run([port.name for port in self._model.outputs], {self._model.input.name: batch})


class _BoundSlot(_Slot):
    def __init__(self, session: ort.InferenceSession, model: ModelFile, batch: np.ndarray, memory: str) -> None:
        super().__init__(session, model)
        self._binding, self._outputs = session.io_binding(), []
        self._input = ort.OrtValue.ortvalue_from_numpy(batch.copy(), memory)
        self._binding.bind_ortvalue_input(model.input.name, self._input)
        for port in model.outputs:
            empty = np.zeros((len(batch), *filter(None, port.shape[1:])), port.dtype)
            self._outputs.append(ort.OrtValue.ortvalue_from_numpy(empty, memory))
            self._binding.bind_ortvalue_output(port.name, self._outputs[-1])
        for _ in range(_WARM_UP_RUNS):
            session.run_with_iobinding(self._binding)

    def upload(self, batch: np.ndarray) -> None:
        self._input.update_inplace(batch)  # a captured graph reads this address, and ignores any newly fed input

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        self.upload(batch)
        self._session.run_with_iobinding(self._binding)
        return [each.numpy().copy() for each in self._outputs]


def _is_shared_with_torch() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
