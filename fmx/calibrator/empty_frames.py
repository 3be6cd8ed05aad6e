"""Telling blank frames and noise from pictures, by a few of their pixels. A network may be quite sure about either."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.core.card import Preprocessing
from fmx.graph.appending import Appender

_SAMPLES = 256
_DIFFERENCES = np.array([[1.0, -1.0, 0.0], [1.0, 0.0, -1.0]])  # from a pixel to its neighbour, and to a far one
_RARE = 0.2  # percent of the model's own pictures, that may be flatter or rougher than the limits
_FLATTER, _ROUGHER = 0.7, 1.05  # than even those


def sample_places(recipe: Preprocessing) -> np.ndarray:
    """Return indices into a flattened input: a row of pixels, one of their neighbours, and one of far pixels."""
    rng, (height, width) = np.random.default_rng(0), recipe.size
    channels = rng.integers(recipe.channels, size=_SAMPLES)
    rows, columns = rng.integers(height, size=(3, _SAMPLES)), rng.integers(max(1, width - 1), size=(3, _SAMPLES))
    rows[1], columns[1] = rows[0], np.minimum(columns[0] + 1, width - 1)
    return np.ravel_multi_index(
        (channels, rows, columns) if recipe.layout == "nchw" else (rows, columns, channels), recipe.shape
    )


@dataclass(frozen=True)
class EmptyFrames:
    places: np.ndarray
    least_contrast: float
    most_roughness: float

    @classmethod
    def fitted(cls, places: np.ndarray, samples: np.ndarray) -> "EmptyFrames":
        """`samples` has the values at those places, for each of the model's own pictures."""
        near, far = np.abs(_DIFFERENCES @ samples).sum(axis=2).T
        roughness = near / far.clip(1e-9)
        return cls(places, _FLATTER * np.percentile(far, _RARE), _ROUGHER * np.percentile(roughness, 100 - _RARE))

    def columns(self, source: ir.Value, add: Appender) -> ir.Value:
        """Add the steps that give two numbers for each picture: above 0 if it is blank, and if it is noise."""
        samples = add.cast(add("Gather", add("Flatten", source), self.places, axis=1), ir.DataType.FLOAT)
        near_and_far = add("ReduceL1", add("MatMul", _DIFFERENCES, samples), [2], keepdims=0)
        return add("Gemm", near_and_far, [[0.0, 1.0], [-1.0, -self.most_roughness]], [self.least_contrast, 0.0])
