"""Bringing any FP32 classifier file to the form that fmx's own exports have."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from fmx.core.card import Card
from fmx.core.errors import FmxError, first_line
from fmx.graph import graphs
from fmx.graph.packing import pack
from fmx.graph.simplification import clean_up
from fmx.runtime.model_file import ModelFile


def standardised(file: ModelFile, card: Card) -> ModelFile:
    proto = onnx.load_from_string(file.content)
    if card.precision != "fp32" or any(
        "Quant" in node.op_type or "QLinear" in node.op_type for node in proto.graph.node
    ):
        raise FmxError(f"{file.path} is already in low precision; pass the FP32 export with -m")
    if file.fixed_batch:
        raise FmxError(f"{file.path} has a fixed batch size; export it with a dynamic one")
    if file.layers:
        return file
    onnx.load_external_data_for_model(proto, str(file.path.parent))
    try:
        if next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")) < graphs.OPSET:
            proto = onnx.version_converter.convert_version(proto, graphs.OPSET)
    except RuntimeError as error:
        raise FmxError(f"cannot convert {file.path} to opset {graphs.OPSET}: {first_line(error)}") from error
    model = ir.from_proto(proto)
    model.ir_version = graphs.IR_VERSION
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    while len(graph.outputs) > 1:
        graph.outputs.pop()
    inputs[0].name, inputs[0].shape, graph.outputs[0].name = "input", ir.Shape(["batch", *file.input_shape]), "logits"
    ClearMetadataAndDocStringPass()(model)
    return pack(clean_up(graphs.tidy(model))[0], card, file.path)
