"""Translations for PyTorch operators that its exporter refuses."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18

op: Any = opset18  # its annotations are for eager use, and this is traced


def _adaptive_max_pool(x: Any, output_size: list[int]) -> tuple[Any, Any]:
    """Where the sizes do not divide, windows overlap and differ in width. Gather each one, repeating its last tap.

    The second result would be the indices. No classifier reads them, and verification would catch one that did.
    """
    sizes = list(x.shape[2:])
    if all(size % wanted == 0 for size, wanted in zip(sizes, output_size, strict=True)):
        window = [size // wanted for size, wanted in zip(sizes, output_size, strict=True)]
        is_global = window == sizes
        x = op.GlobalMaxPool(x) if is_global else op.MaxPool(x, kernel_shape=window, strides=window)[0]
        return x, op.Shape(x)
    for axis, (size, wanted) in enumerate(zip(sizes, output_size, strict=True), start=2):
        starts, ends = np.arange(wanted) * size // wanted, -(-np.arange(1, wanted + 1) * size // wanted)
        taps = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
        windows = op.Gather(x, op.Constant(value=ir.tensor(taps)), axis=axis)
        x = op.ReduceMax(windows, op.Constant(value_ints=[axis + 1]), keepdims=0)
    return x, op.Shape(x)


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.adaptive_max_pool2d.default: _adaptive_max_pool}
