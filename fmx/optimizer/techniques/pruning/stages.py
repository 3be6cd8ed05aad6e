"""The dense layers in order of depth, and which of their outputs are sampled for the refit."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.layer_table import rows_per_picture
from fmx.optimizer.pictures import BATCH

_ROWS_PER_UNKNOWN, _MIN_ROWS, _MAX_ROWS = 40, 8_000, 28_000  # tuned on the GoogLeNets
_FRONTIER_BYTES = 300_000_000


@dataclass(frozen=True)
class Stage:
    """Layers that do not depend on one another."""

    layers: tuple[str, ...]
    frontier: tuple[str, ...]  # the values from which they, and all later layers, can be computed
    batches: int  # how many batches' frontiers fit in memory, here and at every later stage


def plan_stages(model: ir.Model, batches: int) -> list[Stage]:
    depth: dict[ir.Value, int] = dict.fromkeys(model.graph.inputs, 0)
    for node in model.graph:
        if sources := [depth[value] for value in node.inputs if value in depth]:
            depth |= dict.fromkeys(node.outputs, max(sources) + is_dense(node))
    stages = []
    for level in range(max(depth.values()), 0, -1):
        layers = [node for node in model.graph if is_dense(node) and depth.get(node.outputs[0]) == level]
        frontier = [v for v in depth if depth[v] < level and any(depth[n.outputs[0]] >= level for n in v.consumers())]
        size = 4 * BATCH * sum(rows_per_picture(value) * math.prod(graphs.sizes(value)) for value in frontier)
        batches = max(1, min(batches, _FRONTIER_BYTES // max(1, size)))
        stages.append(Stage(tuple(map(graphs.name_of, layers)), tuple(map(graphs.name_of, frontier)), batches))
    return stages[::-1]


@dataclass(frozen=True)
class Sampler:
    """Picks the same output positions of a layer for the original and for every pruned copy."""

    seed: int
    size: tuple[int, ...]
    per_picture: int
    batches: int

    @classmethod
    def for_layer(cls, node: ir.Node, batches: int, share: float = 1.0) -> "Sampler":
        """It takes that `share` of the rows that the layer could use."""
        size = graphs.sizes(node.outputs[0])[1:] or (rows_per_picture(graphs.operand(node)),)
        rows = np.clip(_ROWS_PER_UNKNOWN * graphs.weights(node)[0][0].size, _MIN_ROWS, _MAX_ROWS)
        per_picture = math.ceil(share * min(math.prod(size), rows / (batches * BATCH)))
        return cls(zlib.crc32(graphs.name_of(node).encode()), size, per_picture, batches)

    @property
    def rows(self) -> int:
        return self.batches * BATCH * self.per_picture

    def take(self, array: np.ndarray, batch_number: int) -> np.ndarray:
        """Return one row for each sampled position of an NCHW... array, or for each sampled token."""
        pictures = len(array) // self.size[0] if len(self.size) == 1 else len(array)
        draws = np.random.default_rng([self.seed, batch_number]).random((pictures, math.prod(self.size)))
        positions = draws.argpartition(self.per_picture - 1)[:, : self.per_picture]
        if len(self.size) == 1:
            return array[(self.size[0] * np.arange(pictures)[:, None] + positions).ravel()]
        ys, xs = np.unravel_index(positions, self.size)
        return array[np.arange(pictures)[:, None], :, ys, xs].reshape(positions.size, -1)


def patches(node: ir.Node, inputs: np.ndarray) -> np.ndarray:
    """Return a view of what the layer's kernel sees: pictures, channels, output y, output x, kernel y, kernel x."""
    if node.op_type == "Gemm":
        return inputs
    (height, width), (step_y, step_x), (gap_y, gap_x), pads = graphs.window(node)
    top, left, bottom, right = pads
    padded = np.pad(inputs, ((0, 0), (0, 0), (top, bottom), (left, right))) if any(pads) else inputs
    span = ((height - 1) * gap_y + 1, (width - 1) * gap_x + 1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, axis=(2, 3))
    return windows[:, :, ::step_y, ::step_x, ::gap_y, ::gap_x]
