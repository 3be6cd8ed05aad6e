"""Turning a graph and its card into the bytes of a model file."""

import msgspec
import onnx_ir as ir

from fmx.core.card import CARD_KEY, Card
from fmx.core.files import StrPath
from fmx.graph.graphs import serialize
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
