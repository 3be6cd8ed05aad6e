"""Bringing any FP32 classifier file to the form that the techniques work on: float32 NCHW batches in, logits out."""

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.core.progress import log
from fmx.graph import graphs
from fmx.graph.packing import unpack
from fmx.graph.simplification import PLAIN_BRANCHES, clean_up, run_passes
from fmx.graph.staging import drop_second_output
from fmx.runtime.model_file import ACTIVATIONS, ModelFile

_OPERATORS = {activation: op_type for op_type, activation in ACTIVATIONS.items()}


def standardised(file: ModelFile) -> tuple[ir.Model, Card]:
    """Return the graph and its card. Nothing here is trusted: the search compares the result with the file."""
    card, model = file.card, unpack(file)
    assert card is not None and card.preprocessing is not None
    is_half = any(each.dtype == ir.DataType.FLOAT16 and each.shape for each in model.graph.initializers.values())
    is_quantized = any("Quant" in node.op_type or "QLinear" in node.op_type for node in model.graph)
    if card.approximate:
        raise FmxError(f"{file.path} has spent an accuracy budget already; pass the original export with -m")
    if card.precision != "fp32" or is_half or is_quantized:
        raise FmxError(f"{file.path} is already in low precision; pass the FP32 export with -m")
    is_own = bool(file.layers) and card.preprocessing.layout == "nchw"
    if card.calibration:
        log.warning(f"the result loses the calibration of {file.path}; run fmx calibrate on it")
    drop_second_output(model)
    model = graphs.tidy(model) if is_own else _converted(model, file)
    _end_at_logits(model, card)
    run_passes(model, PLAIN_BRANCHES)
    return model, replace(card, preprocessing=replace(card.preprocessing, layout="nchw"), calibration=None)


def with_activation(graph: ir.Model, card: Card) -> ir.Model:
    """Return a copy that ends as the original did."""
    model = graph.clone()
    if card.activation in _OPERATORS:
        logits = model.graph.outputs[0]
        last = ir.node(_OPERATORS[card.activation], [logits], name="activation")
        model.graph.append(last)
        last.outputs[0].shape, last.outputs[0].type = logits.shape, logits.type
        model.graph.outputs[0], logits.name, last.outputs[0].name = last.outputs[0], "raw_logits", "logits"
    return model


def _converted(model: ir.Model, file: ModelFile) -> ir.Model:
    if file.fixed_batch:
        model.graph.inputs[0].shape = ir.Shape([file.fixed_batch, *file.input_shape])
        model = clean_up(graphs.tidy(model))[0]
        _free_batch(model, file.fixed_batch)
    _take_nchw_floats(model, file)
    ClearMetadataAndDocStringPass()(model)
    return clean_up(graphs.tidy(model))[0]


def _free_batch(model: ir.Model, batch: int) -> None:
    """An exporter writes a fixed batch into the shape of each Reshape. A zero there copies the input's."""
    for node in model.graph:
        shape = graphs.constant(node, 1) if graphs.is_op(node, "Reshape") else None
        before = graphs.operand(node).shape if shape is not None else None
        if shape is not None and before and graphs.constant(node, 0) is None and shape[0] == before[0] == batch:
            node.replace_input_with(1, graphs.new_constant(model.graph, f"{node.name}.shape", np.append(0, shape[1:])))
            node.attributes.pop("allowzero", None)


def _take_nchw_floats(model: ir.Model, file: ModelFile) -> None:
    assert file.card is not None and file.card.preprocessing is not None
    recipe, graph, old = file.card.preprocessing, model.graph, model.graph.inputs[0]
    for value in (value for node in graph for value in node.outputs):
        value.shape = value.type = None
    old.name, shape = "replaced_input", ir.Shape(["batch", recipe.channels, *recipe.size])
    graph.inputs[0] = new = ir.Value(name="input", shape=shape, type=ir.TensorType(ir.DataType.FLOAT))
    if recipe.layout == "nhwc":
        new = graphs.insert(graph[0], "Transpose", [new], "to_nhwc", perm=[0, 2, 3, 1])
    old.replace_all_uses_with(new)


def _end_at_logits(model: ir.Model, card: Card) -> None:
    graph, value = model.graph, model.graph.outputs[0]
    value.name = "replaced_output"
    if card.activation in _OPERATORS:
        while not graphs.is_op(node := value.producer(), *ACTIVATIONS):
            assert node is not None
            value = graphs.operand(node)
        assert node is not None
        value = graphs.operand(node)
    if len(graphs.sizes(value)) != 1 or value.dtype != ir.DataType.FLOAT:
        cast = ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)}, name="logits/Cast")
        rows = ir.node("Flatten", cast.outputs, name="logits/Flatten")
        graph.extend([cast, rows])
        value = rows.outputs[0]
    graph.outputs[0], value.name = value, "logits"
    graphs.tidy(model)
