"""INT8 for the layers after a pooling, in a network that stays in float.

They use each weight once for a picture, so their time goes to reading the weights, and they need no change of layout.
"""

from dataclasses import replace

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes import pooled_as_linear
from fmx.graph.passes.pooled_as_linear import is_large_pooled_layer, is_pooled
from fmx.graph.passes.runner import run_pass
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.precision.calibration import observe
from fmx.optimizer.techniques.precision.int8 import quantize, weighted_layers
from fmx.optimizer.workbench import Proposals, Workbench

NAME, _STEP = "INT8 after pooling", "int8 (after pooling)"
_METHOD = "min-max"  # a picture gives these layers one row, so their peaks are too few to clip by
_MOST_RISK = 0.1  # of the budget; trimming buys as much time with more


def int8_after_pooling(bench: Workbench, draft: Draft) -> Proposals:
    if draft.int8 or bench.card.target == "openvino":
        return draft
    graph, steps = quantized_after_pooling(bench, draft.graph)
    if not steps:
        return draft
    yield (candidate := bench.candidate(NAME, graph, "int8", [*draft.steps, *steps], "rounded"))
    if bench.trials.risk(candidate) > _MOST_RISK * bench.budget or not bench.is_faster(candidate, draft.candidate, 1):
        return draft
    return replace(draft, candidate=candidate, int8_after_pooling=True)


def quantized_after_pooling(bench: Workbench, model: ir.Model) -> tuple[ir.Model, list[str]]:
    """Return the graph, and the steps for its card: none if it has no such layer."""
    run_pass(linear := model.clone(), pooled_as_linear.rewrite)
    layers = weighted_layers(linear)
    in_float = [graphs.name_of(node) for node in layers if not is_large_pooled_layer(node)]
    if len(in_float) == len(layers):
        return model, []
    activations = observe(linear, bench.range_batches, bench.trials.threads, only=is_pooled)
    return quantize(linear, activations, _METHOD, in_float, bench.card.target), [_STEP]
