"""Time per layer, from ONNX Runtime's own trace, under PyTorch's module names."""

import json
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fmx.runtime.engines.bound_buffers import padded
from fmx.runtime.engines.providers import open_session
from fmx.runtime.engines.session import Session
from fmx.runtime.model_file import Layer

_RUNS, _WARM_UP_RUNS = 20, 3
_KERNEL_DECORATIONS = re.compile(r"^fused |(_kernel_time|_nchwc|_nhwc|_quant|_bn|_mul|_token_\d+|/\w+Fusion/?)+$")


@dataclass(frozen=True)
class LayerCost:
    name: str
    kernel: str
    block: str
    ms: float
    flops: int
    mark: str  # why the layer is slower than it could be, if it is

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.ms / 1e6 if self.ms else 0.0


def profile_layers(session: Session, batch: int = 1) -> list[LayerCost]:
    """Return the median time of each kernel, in the order that they run. Fused layers count as one."""
    model = session.model
    known: dict[str, Layer] = {layer.name: layer for layer in model.layers}
    for layer in model.layers:
        known = dict.fromkeys(layer.aliases, layer) | known
    is_int8 = bool(model.card and model.card.precision == "int8")
    costs = []
    for kernel_name, events in _trace(session, batch).items():
        name, details = _KERNEL_DECORATIONS.sub("", kernel_name), events[0]["args"]
        layer = known.get(name) or Layer(name, "", (), 0, 0)
        mark = ""
        if details["provider"] != session.provider:
            mark = f"on {details['provider'].removesuffix('ExecutionProvider')}"
        elif (
            is_int8
            and session.device == "cpu"
            and layer.op
            and "float" in (details.get("output_type_shape") or [{}])[0]
        ):
            mark = "" if layer.op in ("Flatten", "Reshape") else "left INT8"
        ms = float(np.median([event["dur"] for event in events[_WARM_UP_RUNS:] or events])) / 1000
        costs.append(LayerCost(layer.name, details["op_name"], layer.block, ms, layer.flops * batch, mark))
    return costs


def by_block(costs: list[LayerCost]) -> list[LayerCost]:
    blocks = defaultdict(list)
    for cost in costs:
        if cost.block:
            blocks[cost.block].append(cost)
    return [
        LayerCost(name, f"{len(parts)} kernels", name, sum(p.ms for p in parts), sum(p.flops for p in parts), "")
        for name, parts in blocks.items()
    ]


def _trace(session: Session, batch: int) -> dict[str, list[dict[str, Any]]]:
    model = session.model
    inputs = model.random_batch(batch)[: model.fixed_batch]
    with tempfile.TemporaryDirectory() as folder:
        options = model.session_options(session.threads)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder) / "trace")
        traced = open_session(model, session.device, options, session.nhwc)
        for _ in range(_RUNS):
            traced.run(None, {model.input_name: padded(inputs, model.fixed_batch or batch)})
        events = json.loads(Path(traced.end_profiling()).read_bytes())
    kernels = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            kernels[event["name"]].append(event)
    return kernels
