"""Which passes run for which target, in order."""

import onnx_ir as ir

from fmx.core.card import Target
from fmx.core.errors import FmxError, first_line
from fmx.graph.graphs import tidy
from fmx.graph.passes import (
    activation_after_concat,
    activation_after_pool,
    activation_before_split,
    activation_to_branches,
    flat_activations,
    flatten_concats,
    fusable_gelu,
    global_pooling,
    linear_weights,
    merge_siblings,
    separate_siblings,
    unmasked_attention,
    vanishing_weights,
)
from fmx.graph.passes.runner import PassReport, Rewrite, run_pass

_EVERYWHERE = (vanishing_weights.rewrite, global_pooling.rewrite, flatten_concats.rewrite)
_FEWER_ACTIVATIONS = (activation_after_concat.rewrite, activation_after_pool.rewrite)

MERGE_BRANCHES = (merge_siblings.rewrite, activation_before_split.rewrite)
# Each convolution stands alone with its activation: the form that pruning and quantization start from.
PLAIN_BRANCHES = (
    *_EVERYWHERE,
    separate_siblings.rewrite,
    activation_to_branches.rewrite,
    linear_weights.rewrite,
    unmasked_attention.rewrite,
    fusable_gelu.rewrite,
    flat_activations.rewrite,
)
PASSES: dict[Target, tuple[Rewrite, ...]] = {
    "cpu": (*_EVERYWHERE, *_FEWER_ACTIVATIONS),
    "arm": (*_EVERYWHERE, *_FEWER_ACTIVATIONS),
    "openvino": _EVERYWHERE,  # it fuses an activation only next to its convolution
    "cuda": (*_EVERYWHERE, *MERGE_BRANCHES, *_FEWER_ACTIVATIONS),
    "tensorrt": _EVERYWHERE,  # TensorRT merges siblings itself, and fuses an activation only next to its convolution
}


def clean_up(model: ir.Model) -> tuple[ir.Model, PassReport]:
    """Fold constants and BatchNorms with onnxsim."""
    import onnxsim  # it loads PyTorch, which optimizing a file of fmx's own can do without

    try:
        simplified, _ = onnxsim.simplify(ir.to_proto(model))
    except Exception as error:
        raise FmxError(f"onnxsim rejects the graph: {first_line(error)}") from error
    result = tidy(ir.from_proto(simplified))
    return result, PassReport("onnxsim", len(model.graph), len(result.graph))


def run_passes(model: ir.Model, rewrites: tuple[Rewrite, ...]) -> list[PassReport]:
    return [run_pass(model, rewrite) for rewrite in rewrites]
