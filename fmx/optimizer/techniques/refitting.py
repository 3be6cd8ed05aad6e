"""Finishing a draft whose graph was cut down: quantize it as the draft says, and refit its classifier."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fmx.core.card import Precision
from fmx.data.datasets import Dataset
from fmx.graph import graphs
from fmx.graph.features import classifier_layer, feature_count
from fmx.graph.layer_table import total_flops
from fmx.graph.passes import resize_as_products
from fmx.graph.passes.runner import run_pass
from fmx.optimizer.candidates import Draft
from fmx.optimizer.least_squares import MAX_UNKNOWNS, best_ridge
from fmx.optimizer.techniques import late_layers
from fmx.optimizer.techniques.quantization import Quantizer
from fmx.optimizer.workbench import Workbench


def finished(bench: Workbench, draft: Draft, faithful: bool = False) -> Draft:
    """A `faithful` draft is so near the original that rounding matters, and a refit does not."""
    graph, steps = draft.graph, list[str]()
    positions = draft.int8_positions if faithful else 1  # a shrunk network has other small maps than were measured
    if draft.int8:
        quantizer = Quantizer(bench, graph, draft.int8.merge, hasty=not (bench.one_stage or faithful))
        graph, steps = quantizer.quantized(draft.int8)
    elif draft.int8_positions:
        graph, steps = late_layers.quantized(bench, graph, positions)
    if bench.card.target != "openvino":  # after quantizing, which would round these products too
        run_pass(graph := graph.clone(), resize_as_products.rewrite)

    if not faithful:
        pictures = bench.trials.splits.for_refitting(total_flops(draft.graph))
        graph = _with_refitted_classifier(bench, graph, pictures, bench.wanted(draft, len(pictures)))
    precision: Precision = "int8" if steps else "fp32"
    name = ", ".join([*draft.names, late_layers.NAMES[positions] if steps and not draft.int8 else precision.upper()])
    candidate = bench.candidate(name, graph, precision, [*draft.steps, *steps], "fitted")
    return replace(draft, candidate=candidate)


def _with_refitted_classifier(bench: Workbench, model: ir.Model, pictures: Dataset, wanted: np.ndarray) -> ir.Model:
    """A picture gives a convolution many rows to fit, but the last layer only one, so it gains from more pictures."""
    model = model.clone()
    if (node := classifier_layer(model)) and feature_count(model) <= MAX_UNKNOWNS:
        rows = bench.outputs(graphs.up_to(model, graphs.operand(node)), pictures)
        weight, bias = graphs.weights(node)
        correction = best_ridge(rows, wanted - (rows @ weight.T + bias))
        graphs.set_weights(node, weight + correction.weight, bias + correction.bias)
    return model
