"""A network's features: what its last linear layer reads."""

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


def with_features(model: ir.Model) -> ir.Model:
    """Return a copy whose logits are followed by its features, if it has any."""
    model = model.clone()
    if node := classifier_layer(model):
        both = Appender(model.graph, "features/")("Concat", node.outputs[0], node.inputs[0], axis=1)
        model.graph.outputs[0] = as_output(both, "features", "batch", sum(graphs.weights(node)[0].shape))
    return model
