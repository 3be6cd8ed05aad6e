"""Running part of a graph to see the values inside it."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from fmx.graph.graphs import name_of, serialize


class Probe:
    """Computes `outputs` from `inputs` (by default the graph's), running only the nodes between them."""

    def __init__(
        self, model: ir.Model, outputs: Sequence[ir.Value], inputs: Sequence[ir.Value] | None = None, threads: int = 1
    ) -> None:
        graph = ir.convenience.extract(model.graph, list(model.graph.inputs if inputs is None else inputs), outputs)
        part = ir.Model(graph, ir_version=model.ir_version)
        self._outputs = [name_of(value) for value in outputs]
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        options.enable_cpu_mem_arena = False  # a result that was kept would keep the whole arena
        options.add_session_config_entry("session.force_spinning_stop", "1")  # NumPy needs the cores between runs
        self._session = ort.InferenceSession(serialize(part), options, providers=["CPUExecutionProvider"])
        self.inputs = [argument.name for argument in self._session.get_inputs()]

    def __call__(self, feed: np.ndarray | Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = {self.inputs[0]: feed} if isinstance(feed, np.ndarray) else feed
        results = self._session.run(self._outputs, {name: arrays[name] for name in self.inputs})
        return dict(zip(self._outputs, results, strict=True))


def by_channel(values: np.ndarray, pictures: int, channels: int) -> np.ndarray:
    """Return a view of pictures, channels and positions. A transformer folds its tokens into the batch."""
    if values.shape[1:] == (channels,):
        return values.reshape(pictures, -1, channels).transpose(0, 2, 1)
    return values.reshape(pictures, channels, -1)


def sample_positions(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """From an array of pictures, channels and positions, return `count` rows of channels for each picture."""
    positions = rng.permutation(values.shape[2])[:count]
    return values[:, :, positions].transpose(0, 2, 1).reshape(-1, values.shape[1])
