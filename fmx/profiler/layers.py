"""Time per layer, as the engine measures it, under PyTorch's module names."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from fmx.runtime.engines.session import Session
from fmx.runtime.model_file import Layer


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


def profile_layers(session: Session, batch: np.ndarray) -> list[LayerCost]:
    """Return the median time of each kernel, in the order that they run. Fused layers count as one."""
    model = session.model
    known: dict[str, Layer] = {layer.name: layer for layer in model.layers}
    for layer in model.layers:
        known = dict.fromkeys(layer.aliases, layer) | known
    is_int8 = bool(model.card and model.card.precision == "int8")
    costs = []
    for kernel in session.kernels(batch):
        layer = known.get(kernel.name) or Layer(kernel.name, "", (), 0, 0)
        mark = ""
        if kernel.elsewhere:
            mark = f"on {kernel.elsewhere}"
        elif is_int8 and not session.is_gpu and kernel.is_float and layer.op not in ("", "Flatten", "Reshape"):
            mark = "left INT8"
        costs.append(LayerCost(layer.name, kernel.kind, layer.block, kernel.ms, layer.flops * len(batch), mark))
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
