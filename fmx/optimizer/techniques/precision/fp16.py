"""FP16 graphs for GPUs, with float32 at the input and the output."""

import warnings
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnxruntime.transformers.float16 import convert_float_to_float16

from fmx.graph import graphs
from fmx.optimizer.techniques.precision.calibration import Activation

_SAFE_MAGNITUDE = float(np.finfo(np.float16).max) / 4


def overflowing_layer(model: ir.Model, activations: Mapping[str, Activation]) -> str | None:
    """Name the first layer that is too large for FP16. The CPU provider computes in float32, and would hide it."""
    for node in model.graph:
        outputs = [activations[name].peak for value in node.outputs if (name := graphs.name_of(value)) in activations]
        weights = [np.abs(array).max() for array in graphs.weights(node)] if graphs.has_weights(node) else []
        if max([0, *outputs, *weights]) > _SAFE_MAGNITUDE:
            return node.name
    return None


def to_fp16(model: ir.Model) -> ir.Model:
    with warnings.catch_warnings(action="ignore"):
        return graphs.tidy(ir.from_proto(convert_float_to_float16(ir.to_proto(model), keep_io_types=True)))
