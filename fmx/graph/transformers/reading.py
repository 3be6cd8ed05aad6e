"""Finding a transformer's blocks, and their weights.

Each library exports attention with reshapes of its own. So the weights are not traced through those, but measured: a
linear map gives itself away on unit vectors. Whatever is not linear is misread, and `rewriting` finds that out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.flat_activations import elementwise_after
from fmx.graph.passes.runner import Decline
from fmx.graph.probe import Probe


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray  # outputs first
    bias: np.ndarray


@dataclass(frozen=True)
class Attention:
    norm: ir.Node
    heads: int
    query: Linear  # with the scale of the scores
    key: Linear
    value: Linear
    output: Linear


@dataclass(frozen=True)
class Perceptron:
    norm: ir.Node
    hidden: ir.Node
    activation: list[ir.Node]
    output: Linear  # with any layer scale


@dataclass(frozen=True)
class Encoder:
    """Each block adds attention and then a perceptron to the tokens, with a LayerNorm before each."""

    start: ir.Value
    blocks: list[tuple[Attention, Perceptron]]
    end: ir.Value


@dataclass(frozen=True)
class _Branch:
    norm: ir.Node
    nodes: list[ir.Node]
    result: ir.Value
    join: ir.Node


def has_attention(model: ir.Model) -> bool:
    softmaxes = (node for node in model.graph if graphs.is_op(node, "Softmax"))
    return any(graphs.is_op(graphs.sole_consumer(node.outputs[0]), "MatMul") for node in softmaxes)


def read_encoder(model: ir.Model) -> Encoder:
    branches = []
    branch = next(filter(None, (_branch_from(node.outputs[0]) for node in model.graph)), None)
    while branch:
        branches.append(branch)
        branch = _branch_from(branch.join.outputs[0])
    if not branches or len(branches) % 2:
        raise Decline("its blocks are not attention and a perceptron, each after a LayerNorm")
    pairs = zip(branches[::2], branches[1::2], strict=True)
    blocks = [(_attention(model, first), _perceptron(model, second)) for first, second in pairs]
    return Encoder(graphs.operand(branches[0].norm), blocks, branches[-1].join.outputs[0])


def _branch_from(tokens: ir.Value) -> _Branch | None:
    readers = {node.op_type: node for node in tokens.consumers() if node.op_type != "Shape"}
    if readers.keys() != {"LayerNormalization", "Add"} or len(graphs.sizes(tokens)) != 2:
        return None
    norm, join = readers["LayerNormalization"], readers["Add"]
    nodes, pending = [], [norm]
    while pending:
        fresh = [node for node in pending.pop().successors() if node is not join and node not in nodes]
        nodes += [node for node in fresh if node.op_type != "Shape"]
        pending += [node for node in fresh if node.op_type != "Shape"]
    results = [value for value in graphs.operands(join) if value.producer() in nodes]
    return _Branch(norm, nodes, results[0], join) if results and all(graphs.sizes(tokens)) else None


def _attention(model: ir.Model, branch: _Branch) -> Attention:
    softmaxes = [node for node in branch.nodes if node.op_type == "Softmax"]
    mixing = graphs.sole_consumer(softmaxes[0].outputs[0]) if len(softmaxes) == 1 else None
    scoring, scale = graphs.operand(softmaxes[0]).producer() if mixing else None, 1.0
    if scoring and graphs.is_op(scoring, "Mul", "Div") and (factor := graphs.constant(scoring, 1)) is not None:
        scale = float(factor.flat[0]) ** (1 if scoring.op_type == "Mul" else -1)
        scoring = graphs.operand(scoring).producer()
    if not (mixing and scoring and graphs.is_op(mixing, "MatMul") and graphs.is_op(scoring, "MatMul")):
        raise Decline("its attention has more to it than a softmax of products")
    tokens, channels = graphs.sizes(branch.result)
    units = _units(tokens, channels)
    parts = [*graphs.operands(scoring), graphs.operand(mixing, 1)]
    query, key, value = _run(model, branch.norm.outputs[0], units, parts)
    if not query.shape[-2] == key.shape[-1] == value.shape[-2] == tokens:
        raise Decline("its tokens do not all attend to one another")
    depth = value.shape[-1]
    heads = value.size // (len(units) * tokens * depth)

    def by_token(by_head: np.ndarray) -> np.ndarray:
        return by_head.reshape(len(units), heads, tokens, -1).swapaxes(1, 2)

    def projected(mixed: np.ndarray) -> np.ndarray:
        by_head = mixed.reshape(len(mixed), tokens, heads, depth).swapaxes(1, 2).reshape(-1, *value.shape[1:])
        return _run(model, mixing.outputs[0], by_head, [branch.result], len(mixed))[0]

    queries, keys, values = (_linear(by_token(each), channels) for each in (scale * query, key.swapaxes(-1, -2), value))
    return Attention(branch.norm, heads, queries, keys, values, _measured(projected, tokens, heads * depth))


def _perceptron(model: ir.Model, branch: _Branch) -> Perceptron:
    layers = [node for node in branch.nodes if graphs.has_weights(node)]
    activation = elementwise_after(layers[0].outputs[0]) if len(layers) == 2 else []
    if not activation or activation[-1].outputs[0] is not graphs.operand(layers[1]):
        raise Decline("its perceptron is not two linear layers with an activation between")
    tokens, width = graphs.sizes(branch.result)[0], len(graphs.weights(layers[0])[0])

    def projected(hidden: np.ndarray) -> np.ndarray:
        return _run(model, activation[-1].outputs[0], hidden.reshape(-1, width), [branch.result], len(hidden))[0]

    return Perceptron(branch.norm, layers[0], activation, _measured(projected, tokens, width))


def _units(tokens: int, channels: int) -> np.ndarray:
    """Return a batch whose tokens are each unit vector in turn, and then zeros."""
    pictures = max(2, math.ceil((channels + 1) / tokens))
    return np.eye(pictures * tokens, channels, dtype=np.float32).reshape(pictures, tokens, channels)


def _measured(function: Callable[[np.ndarray], np.ndarray], tokens: int, channels: int) -> Linear:
    return _linear(function(_units(tokens, channels)), channels)


def _linear(on_units: np.ndarray, channels: int) -> Linear:
    rows = on_units.reshape(math.prod(on_units.shape[:2]), -1)
    return Linear((rows[:channels] - rows[channels]).T, rows[channels])


def _run(
    model: ir.Model, source: ir.Value, array: np.ndarray, outputs: list[ir.Value], pictures: int | None = None
) -> list[np.ndarray]:
    """A reshape may take the batch size from the graph's input, so that is fed too."""
    picture = model.graph.inputs[0]
    blank = np.zeros((pictures or len(array), *graphs.sizes(picture)), np.float32)
    feed = {graphs.name_of(source): np.ascontiguousarray(array), graphs.name_of(picture): blank}
    return list(Probe(model, outputs, [source, picture])(feed).values())
