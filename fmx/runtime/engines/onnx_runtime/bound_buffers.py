"""Running a GPU session through buffers of fixed address and shape, as CUDA graphs need."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort

from fmx.runtime.engines.session import padded
from fmx.runtime.model_file import ModelFile

_WARM_UP_RUNS = 3  # ONNX Runtime captures a CUDA graph only after plain runs


class BoundBuffers:
    """Pads each batch to one of a few sizes, since every new size makes the convolutions plan again."""

    def __init__(self, session: ort.InferenceSession, model: ModelFile, sizes: Sequence[int], memory: str) -> None:
        self._session, self._model, self._memory = session, model, memory
        self._sizes = sizes
        self._slots: dict[int, tuple[ort.OrtValue, ort.OrtValue, ort.IOBinding, ort.RunOptions]] = {}
        self._thread = ThreadPoolExecutor(1, "fmx-gpu")  # a CUDA graph belongs to the thread that captured it

    def run(self, batch: np.ndarray) -> np.ndarray:
        """Run at most the largest size. Copying the result back waits for the device."""
        return self._thread.submit(self._run, batch).result()

    def upload(self, batch: np.ndarray) -> None:
        """Only copy the batch to the device, so that the profiler can time that step."""
        self._thread.submit(self._upload, batch).result()

    def _run(self, batch: np.ndarray) -> np.ndarray:
        _, output, binding, options = self._slots[self._upload(batch)]
        self._session.run_with_iobinding(binding, options)
        return output.numpy()[: len(batch)].copy()

    def _upload(self, batch: np.ndarray) -> int:
        size = next(size for size in self._sizes if size >= len(batch))
        if size not in self._slots:
            self._bind(size)
        # A captured graph reads this address and ignores any newly fed input.
        self._slots[size][0].update_inplace(padded(batch, size))
        return size

    def _bind(self, size: int) -> None:
        source, output = self._model.input, self._model.output
        shapes = {source: self._model.input_shape, output: tuple(filter(None, output.shape[1:]))}
        buffers = [
            ort.OrtValue.ortvalue_from_numpy(np.zeros((size, *shape), port.dtype), self._memory)
            for port, shape in shapes.items()
        ]
        binding, options = self._session.io_binding(), ort.RunOptions()
        binding.bind_ortvalue_input(source.name, buffers[0])
        binding.bind_ortvalue_output(output.name, buffers[1])
        options.add_run_config_entry("gpu_graph_id", str(size))
        for _ in range(_WARM_UP_RUNS):
            self._session.run_with_iobinding(binding, options)
        self._slots[size] = (buffers[0], buffers[1], binding, options)
