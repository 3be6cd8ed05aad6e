"""INT8 for a few wide layers of a network that stays in float, where their time goes to reading the weights."""

from dataclasses import replace

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.small_maps import is_wide_and_small, with_linear_layers
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.precision.calibration import observe
from fmx.optimizer.techniques.precision.int8 import quantize, weighted_layers
from fmx.optimizer.workbench import Proposals, Workbench

NAMES = {1: "INT8 after pooling", 64: "INT8 on small maps"}  # by the most positions that such a layer meets
_METHOD = "min-max"  # a picture gives these layers few rows, so their peaks are too few to clip by
_MOST_RISK = 0.2  # of the budget; trimming buys as much time with more


def int8(bench: Workbench, draft: Draft) -> Proposals:
    if draft.int8 or bench.card.target == "openvino":
        return draft
    tried = {0}  # counts of layers
    for positions, name in NAMES.items():
        linear = with_linear_layers(draft.graph, positions)
        if (count := len(_layers(linear, positions))) in tried:
            continue
        tried.add(count)
        graph, steps = _in_int8(bench, linear, positions)
        yield (candidate := bench.candidate(name, graph, "int8", [*draft.steps, *steps], "rounded"))
        is_faithful = bench.trials.risk(candidate) <= _MOST_RISK * bench.budget
        if is_faithful and bench.gains_a_little(candidate, draft.candidate):
            draft = replace(draft, candidate=candidate, int8_positions=positions)
    return draft


def quantized(bench: Workbench, model: ir.Model, most_positions: int) -> tuple[ir.Model, list[str]]:
    """Return the graph, and the steps for its card: none if it has no such layer."""
    linear = with_linear_layers(model, most_positions)
    return _in_int8(bench, linear, most_positions) if _layers(linear, most_positions) else (model, [])


def _in_int8(bench: Workbench, linear: ir.Model, most_positions: int) -> tuple[ir.Model, list[str]]:
    layers = _layers(linear, most_positions)
    in_float = [graphs.name_of(node) for node in linear.graph if node not in layers]
    rows = observe(linear, bench.range_batches, bench.trials.threads, only=lambda value: len(graphs.sizes(value)) == 1)
    return quantize(linear, rows, _METHOD, in_float, bench.card.target), [NAMES[most_positions].lower()]


def _layers(model: ir.Model, most_positions: int) -> list[ir.Node]:
    linear = (node for node in weighted_layers(model) if node.op_type == "Gemm")
    return [node for node in linear if is_wide_and_small(node, most_positions)]
