"""Joining two networks into one graph of standard operators, in which the second sees only the first's close calls."""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.runtime.scoring import Scoring
from fmx.runtime.stages import MARGIN_NAME, SECOND_STAGE


def staged(first: ir.Model, second: ir.Model, margin: float, scoring: Scoring, whole_batch: bool = False) -> ir.Model:
    """Both give logits from the same input. A picture goes on if the first's answer leads by less than `margin`.

    With `whole_batch`, the second runs on all of a batch with a close call, so that no shape depends on the pictures.
    """
    model, later = first.clone(), second.clone()
    graph, source, quick = model.graph, model.graph.inputs[0], model.graph.outputs[0]
    quick.name = "first_logits"
    limit = graphs.new_constant(graph, MARGIN_NAME, np.full(1, margin, np.float32))
    leads = _leads(graph, quick, scoring)
    is_needed = _add(graph, "Less", [_add(graph, "ReduceMin", [leads], keepdims=0), limit])

    careful = ir.Graph([], [], nodes=[], name="second stage")
    is_close = _add(careful, "Less", [leads, limit], "each")
    if whole_batch:
        careful.outputs.append(_add(careful, "Where", [is_close, _move(later, careful, source), quick]))
    else:
        rows = _add(
            careful, "Gather", [_add(careful, "NonZero", [is_close]), _constant(careful, "first_axis", 0)], "rows"
        )
        pictures = _add(careful, "Gather", [source, rows], "pictures")
        pictures.shape, pictures.type = ir.Shape(["close_calls", *graphs.sizes(source)]), source.type
        answers = _move(later, careful, pictures)
        places = _add(careful, "Unsqueeze", [rows, _constant(careful, "last_axis", [1])])
        careful.outputs.append(_add(careful, "ScatterND", [quick, places, answers]))
    untouched = ir.Graph([], [], nodes=[], name="first stage alone")
    untouched.outputs.append(_add(untouched, "Identity", [quick]))

    graph.outputs[0] = result = _add(graph, "If", [is_needed], then_branch=careful, else_branch=untouched)
    for value in (result, careful.outputs[0], untouched.outputs[0]):
        value.shape, value.type = quick.shape, quick.type
    result.name = "logits"
    return model


def _leads(graph: ir.Graph, logits: ir.Value, scoring: Scoring) -> ir.Value:
    """Return a column with `Scoring.margins` of each picture."""
    if scoring.is_multi_label or graphs.channel_count(logits) == 1:
        return _add(graph, "ReduceMin", [_add(graph, "Abs", [logits]), _constant(graph, "tags", [1])], "tags")
    best = ir.node("TopK", [logits, _constant(graph, "two", [2])], num_outputs=2, name="gate/TopK")
    best.outputs[0].name, best.outputs[1].name = "gate/best", "gate/classes"
    graph.append(best)
    difference = graphs.new_constant(graph, "gate/difference", np.array([[1], [-1]], np.float32))
    return _add(graph, "MatMul", [best.outputs[0], difference])


def _move(model: ir.Model, branch: ir.Graph, source: ir.Value) -> ir.Value:
    """Move a model's nodes and weights into a branch, where ONNX Runtime fuses them as in a graph of their own."""
    graph, output = model.graph, model.graph.outputs.pop()
    graph.inputs[0].replace_all_uses_with(source)
    nodes, weights = list(graph), list(graph.initializers.values())
    graph.remove(nodes)
    graph.initializers.clear()
    for node in nodes:
        node.name = f"{SECOND_STAGE}{node.name}"
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = f"{SECOND_STAGE}{value.name}"
    for value in (value for node in nodes for value in node.outputs if value.shape is not None):
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape or ()])
    for weight in weights:
        branch.register_initializer(weight)
    branch.extend(nodes)
    return output


def _constant(graph: ir.Graph, name: str, values: int | list[int]) -> ir.Value:
    return graphs.new_constant(graph, f"gate/{name}", np.array(values, np.int64))


def _add(graph: ir.Graph, op_type: str, inputs: list[ir.Value], detail: str = "", **attributes: object) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, name=f"gate/{op_type} {detail}".strip())  # type: ignore[arg-type]
    node.outputs[0].name = f"{node.name}:out"
    graph.append(node)
    return node.outputs[0]
