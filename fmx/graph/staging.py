"""Joining two networks into one graph of standard operators, in which the second sees only the first's close calls."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fmx.graph import graphs
from fmx.graph.appending import Appender
from fmx.runtime.model_file import CLOSE_CALLS
from fmx.runtime.scoring import Scoring
from fmx.runtime.stages import MARGIN_NAME, SECOND_STAGE


def staged(
    first: ir.Model,
    second: ir.Model,
    margin: float,
    scoring: Scoring,
    whole_batch: bool = False,
    shared: Collection[str] = (),
) -> ir.Model:
    """Both give logits from the same input. A picture goes on if the first's answer leads by less than `margin`.

    With `whole_batch`, the second runs on all of a batch with a close call, so that no shape depends on the pictures.
    `shared` names values with a row for each picture that both compute alike: the second takes them from the first.
    """
    model, later = first.clone(), _starting_from(second, shared)
    graph, quick, values = model.graph, model.graph.outputs[0], ir.convenience.create_value_mapping(model.graph)
    sources = [graph.inputs[0], *(values[name] for name in shared)]
    taken = {each: source for each, source in zip(later.graph.inputs, sources, strict=True) if each.uses()}
    quick.name = "first_logits"
    limit = graphs.new_constant(graph, MARGIN_NAME, np.full(1, margin, np.float32))
    add = Appender(graph, "gate/")
    leads = _leads(graph, add, quick, scoring)
    is_needed = add("Less", add("ReduceMin", leads, keepdims=0), limit)

    careful = ir.Graph([], [], nodes=[], name="second stage")
    inside = Appender(careful, CLOSE_CALLS)
    is_close = inside("Less", leads, limit)
    if whole_batch:
        careful.outputs.append(inside("Where", is_close, _move(later, careful, taken), quick))
    else:
        rows = inside("Gather", inside("NonZero", is_close), 0)
        for each, source in taken.items():
            taken[each] = part = inside("Gather", source, rows)
            part.shape, part.type = ir.Shape(["close_calls", *graphs.sizes(source)]), source.type
        answers = _move(later, careful, taken)
        careful.outputs.append(inside("ScatterND", quick, inside("Unsqueeze", rows, [1]), answers))
    untouched = ir.Graph([], [], nodes=[], name="first stage alone")
    untouched.outputs.append(Appender(untouched, "gate/clear ")("Identity", quick))

    graph.outputs[0] = result = add("If", is_needed, then_branch=careful, else_branch=untouched)
    for value in (result, careful.outputs[0], untouched.outputs[0]):
        value.shape, value.type = quick.shape, quick.type
    result.name = "logits"
    return model


class Gate:
    """The If of a graph that `staged` made."""

    def __init__(self, node: ir.Node) -> None:
        self._node = node
        self.careful, self._untouched = (graphs.attribute(node, name) for name in ("then_branch", "else_branch"))
        self._join = self.careful.outputs[0].producer()
        self._places = (2, 1) if self._join.op_type == "Where" else (0, 2)  # of each stage's logits, in the join
        self.first_logits, self.second_logits = (graphs.operand(self._join, index) for index in self._places)

    @classmethod
    def of(cls, model: ir.Model) -> "Gate | None":
        node = next((node for node in model.graph if graphs.name_of(node).startswith("gate/If")), None)
        return cls(node) if node else None

    def joined(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """Return one more output of the If, which has the row of whichever stage answered each picture."""
        inputs = list(self._join.inputs)
        inputs[self._places[0]], inputs[self._places[1]] = first, second
        self.careful.outputs.append(Appender(self.careful, "gate/also close ")(self._join.op_type, *inputs))
        self._untouched.outputs.append(Appender(self._untouched, "gate/also clear ")("Identity", first))
        self._node.resize_outputs(2)
        self._node.outputs[1].name = "gate/also"
        for value in (self._node.outputs[1], self.careful.outputs[1], self._untouched.outputs[1]):
            value.shape, value.type = ir.Shape([None, 1]), ir.TensorType(ir.DataType.FLOAT)
        return self._node.outputs[1]

    def drop_joined(self) -> None:
        for branch in (self.careful, self._untouched):
            while len(branch.outputs) > 1:
                branch.outputs.pop()
        self._node.resize_outputs(1)

    def open(self) -> None:
        """Move the second stage into the main graph, where it sees every picture and its values can be read."""
        graph, nodes, weights = self._node.graph, list(self.careful), list(self.careful.initializers.values())
        assert graph is not None
        graph.initializers[MARGIN_NAME].const_value = ir.tensor(np.full(1, np.inf, np.float32), name=MARGIN_NAME)
        self.careful.outputs.clear()
        self.careful.remove(nodes)
        self.careful.initializers.clear()
        for weight in weights:
            graph.register_initializer(weight)
        graph.insert_before(self._node, nodes)


def drop_second_output(model: ir.Model) -> None:
    """Leave only the scores, and what computes them."""
    while len(model.graph.outputs) > 1:
        model.graph.outputs.pop()
    RemoveUnusedNodesPass()(model)
    if gate := Gate.of(model):
        gate.drop_joined()
        RemoveUnusedNodesPass()(model)


def _leads(graph: ir.Graph, add: Appender, logits: ir.Value, scoring: Scoring) -> ir.Value:
    """Return a column with `Scoring.margins` of each picture."""
    if scoring.is_multi_label or graphs.channel_count(logits) == 1:
        return add("ReduceMin", add("Abs", logits), [1])
    best = ir.node("TopK", [logits, graphs.new_constant(graph, "gate/two", np.array([2]))], num_outputs=2)
    best.name, best.outputs[0].name, best.outputs[1].name = "gate/TopK", "gate/best", "gate/classes"
    graph.append(best)
    return add("MatMul", best.outputs[0], [[1.0], [-1.0]])


def _starting_from(model: ir.Model, names: Collection[str]) -> ir.Model:
    """Return a copy in which those values are further inputs."""
    model = model.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    for name in names:
        model.graph.inputs.append(given := ir.Value(name=f"{name}:given"))
        values[name].replace_all_uses_with(given)
    RemoveUnusedNodesPass()(model)
    return model


def _move(model: ir.Model, branch: ir.Graph, inputs: dict[ir.Value, ir.Value]) -> ir.Value:
    """Move a model's nodes and weights into a branch, where ONNX Runtime fuses them as in a graph of their own."""
    graph, output = model.graph, model.graph.outputs.pop()
    for own, source in inputs.items():
        own.replace_all_uses_with(source)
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
