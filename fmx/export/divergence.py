"""Finding the first layer at which a model file departs from PyTorch."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx, nn

from fmx.export.tracing import trace
from fmx.graph import graphs
from fmx.graph.probe import Probe
from fmx.runtime.model_file import ModelFile

# Of a layer's largest value. The strictest is tried last, so that rounding is not blamed while a real fault waits.
_THRESHOLDS = {"fp32": (1e-4, 1e-5), "fp16": (0.02, 0.005), "int8": (0.5, 0.2)}


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.values: dict[fx.Node, np.ndarray] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "call_function" and isinstance(result, torch.Tensor) and result.is_floating_point():
            self.values[node] = result.detach().numpy().copy()
        return result


def first_divergence(module: nn.Module, model: ModelFile, batch: np.ndarray, precision: str) -> str | None:
    """Compare each value that the file and the traced module share by name, and blame the first that differs."""
    # A network that was cut down shares no layer with PyTorch's.
    program = trace(module, batch.shape[1:])[1] if precision in _THRESHOLDS else None
    if program is None:
        return None
    recorder = _Recorder(program.module())
    inputs = np.concatenate([batch, batch])[:3]  # the traced program takes two or more
    with torch.no_grad():
        recorder.run(torch.from_numpy(inputs.copy()))
    expected = recorder.values
    if broken := next((node for node, value in expected.items() if np.isnan(value).any()), None):
        return f"{_layer_name(broken)} (NaN in PyTorch too)"

    graph = graphs.deserialize(model.content)
    values = ir.convenience.create_value_mapping(graph.graph)
    shared = {node: values[node.name] for node in expected if node.name in values}
    last = list(expected)[-1]
    shared[last] = graph.graph.outputs[0]
    actual = _values_until_failure(graph, list(shared.values()), inputs)
    for threshold in _THRESHOLDS[precision]:
        for node, value in shared.items():
            if _differs(actual.get(graphs.name_of(value)), expected[node], threshold):
                return _blame(node, set(shared))
    return _blame(last, set(shared))


def _values_until_failure(model: ir.Model, values: list[ir.Value], batch: np.ndarray) -> dict[str, np.ndarray]:
    """Return the longest run of values, from the start, that ONNX Runtime can compute."""
    found: dict[str, np.ndarray] = {}
    low, high, count = 0, len(values), len(values)
    while low < high:
        try:
            found, low = Probe(model, list(dict.fromkeys(values[:count])))(batch), count
        except Exception:
            high = count - 1
        count = (low + high + 1) // 2
    return found


def _differs(actual: np.ndarray | None, expected: np.ndarray, threshold: float) -> bool:
    if actual is None or actual.shape != expected.shape:
        return True
    finite = np.isfinite(expected)
    return not np.allclose(actual, expected, rtol=0, atol=threshold * np.abs(expected[finite]).max(initial=0))


def _blame(node: fx.Node, checked: set[fx.Node]) -> str:
    """Name the layer, with those before it that were fused into it and so could not be checked alone."""
    suspects, pending = {node}, [node]
    while pending:
        fresh = [n for n in pending.pop().all_input_nodes if n.op == "call_function" and n not in checked | suspects]
        suspects.update(fresh)
        pending += fresh
    weighted = [n for n in sorted(suspects) if any(source.op == "get_attr" for source in n.all_input_nodes)]
    return " + ".join(dict.fromkeys(map(_layer_name, weighted or [node])))


def _layer_name(node: fx.Node) -> str:
    scopes = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return str(scopes[-1]) if scopes else node.name
