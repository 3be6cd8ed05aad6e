"""FP16 graphs for GPUs, with float32 at the input and the output."""

import warnings
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnxruntime.transformers.float16 import convert_float_to_float16

from fmx.export import graphs
from fmx.export.precision.calibration import Activation

_SAFE_MAGNITUDE = float(np.finfo(np.float16).max) / 4


def to_fp16(model: ir.Model, activations: Mapping[str, Activation]) -> ir.Model:
    """Convert all but the nodes that could overflow. The CPU provider computes in float32, so it would not show them."""
    large = {name for name, each in activations.items() if max(each.highs.max(), -each.lows.min()) > _SAFE_MAGNITUDE}
    large |= {name for name, value in model.graph.initializers.items() if _peak(value) > _SAFE_MAGNITUDE}
    touched = [
        node for node in model.graph if large & {value.name for value in (*graphs.operands(node), *node.outputs)}
    ]
    # The raw value under a Relu is not observed, and is at least as large.
    feeders = [graphs.operand(node).producer() for node in touched if graphs.is_op(node, "Relu", "Clip")]
    with warnings.catch_warnings(action="ignore"):
        converted = convert_float_to_float16(
            ir.to_proto(model),
            keep_io_types=True,
            node_block_list=[node.name for node in (*touched, *feeders) if node is not None],
        )
    return graphs.tidy(ir.from_proto(converted))


def _peak(value: ir.Value) -> float:
    is_float = value.const_value is not None and value.dtype == ir.DataType.FLOAT
    return (
        float(np.abs(value.const_value.numpy()).max(initial=0)) if value.const_value is not None and is_float else 0.0
    )
