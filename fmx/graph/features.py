"""A network's features: what its last linear layer reads, and the map that was pooled for it."""

import math

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.appending import Appender, as_output
from fmx.graph.channels import is_dense


def classifier_layer(model: ir.Model) -> ir.Node | None:
    """Return the float linear layer that gives the logits, if one does."""
    node = model.graph.outputs[0].producer()
    return node if node and node.op_type == "Gemm" and is_dense(node) else None


def feature_count(model: ir.Model) -> int:
    node = classifier_layer(model)
    return graphs.weights(node)[0].shape[1] if node else 0


def feature_map_shape(model: ir.Model) -> tuple[int, ...]:
    """Return the channels, rows and columns of what `with_feature_map` adds."""
    value = _pooled_map(model)
    return graphs.sizes(value) if value else (feature_count(model), 1, 1)


def with_feature_map(model: ir.Model) -> ir.Model:
    """Return a copy whose logits are followed by its last map, flattened, or else by any features that it has."""
    model, size = model.clone(), math.prod(feature_map_shape(model))
    logits, add = model.graph.outputs[0], Appender(model.graph, "features/")
    if size:
        last = logits.producer()
        assert last is not None
        flat = as_output(add("Flatten", _pooled_map(model) or last.inputs[0], axis=1), "flat features", "batch", size)
        both = add("Concat", logits, flat, axis=1)
        model.graph.outputs[0] = as_output(both, "features", "batch", graphs.channel_count(logits) + size)
    return model


def _pooled_map(model: ir.Model) -> ir.Value | None:
    for node in reversed(model.graph):
        if graphs.is_op(node, "GlobalAveragePool", "GlobalMaxPool", "ReduceMean"):
            sizes = graphs.sizes(graphs.operand(node))
            if len(sizes) == 3 and all(sizes) and math.prod(graphs.sizes(node.outputs[0])) == sizes[0]:
                return graphs.operand(node)
    return None
