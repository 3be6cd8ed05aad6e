"""Between a model file and a graph that can be edited."""

import msgspec
import onnx
import onnx_ir as ir

from fmx.core.card import CARD_KEY, Card
from fmx.core.errors import FmxError, first_line
from fmx.core.files import StrPath
from fmx.graph.graphs import IR_VERSION, OPSET, serialize
from fmx.graph.layer_table import describe
from fmx.runtime.model_file import BLOCKS_KEY, LAYERS_KEY, ModelFile


def pack(model: ir.Model, card: Card, path: StrPath) -> ModelFile:
    """Return the file as it would be at `path`, without writing it."""
    model.metadata_props[CARD_KEY] = card.to_json()
    for key, table in zip((LAYERS_KEY, BLOCKS_KEY), describe(model), strict=True):
        model.metadata_props[key] = msgspec.json.encode(table).decode()
    used = {node.domain for node in model.graph.all_nodes()} | {""}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    return ModelFile.from_bytes(serialize(model), path)


def unpack(file: ModelFile) -> ir.Model:
    """Return anyone's file with its weights inside, at fmx's opset or later, and with only the ports that fmx uses."""
    proto = onnx.load_from_string(file.content)
    onnx.load_external_data_for_model(proto, str(file.path.parent))
    try:
        if next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")) < OPSET:
            proto = onnx.version_converter.convert_version(proto, OPSET)
    except RuntimeError as error:
        raise FmxError(f"cannot convert {file.path} to opset {OPSET}: {first_line(error)}") from error
    model = ir.from_proto(proto)
    model.ir_version = IR_VERSION
    for ends, ports in ((model.graph.inputs, [file.input]), (model.graph.outputs, file.outputs)):
        kept = [next(value for value in ends if value.name == port.name) for port in ports]
        ends.clear()
        ends.extend(kept)
    return model
