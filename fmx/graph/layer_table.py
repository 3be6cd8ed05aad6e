"""A graph as a table of layers, with its Inception and residual blocks found by their structure."""

import math
from functools import reduce

import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.operators import operator_of
from fmx.runtime.model_file import UNKNOWN, Block, Layer

_PLUMBING = ("QuantizeLinear", "DequantizeLinear", "Cast")
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def describe(model: ir.Model) -> tuple[list[Layer], list[Block]]:
    flowing = _flowing_values(model.graph)
    nodes = [node for node in model.graph.all_nodes() if node.outputs[0] in flowing]
    blocks, membership = _find_blocks(model.graph, nodes, flowing)
    counted: set[ir.Value] = set()
    layers = []
    for node in nodes:
        if graphs.is_op(node, *_PLUMBING):
            continue
        stored = {_stored(value) for value in graphs.operands(node) if value not in flowing and _is_float(value)}
        is_learned = not graphs.is_op(node, "Clip", "Pow", "Resize", "Pad")
        parameters = sum(v.const_value.size for v in stored - counted if v.const_value is not None) if is_learned else 0
        counted |= stored
        name, shape = graphs.name_of(node), graphs.sizes(node.outputs[0])
        layers.append(
            Layer(name, node.op_type, shape, parameters, flops(node), membership.get(node, ""), _aliases(node))
        )
    return layers, blocks


def total_flops(model: ir.Model) -> int:
    return sum(map(flops, model.graph))


def flops(node: ir.Node) -> int:
    if not graphs.is_op(node, *_WEIGHTED) or graphs.name_of(node).startswith("gate/"):
        return 0
    source, weight, output = graphs.operand(node), graphs.operand(node, 1), node.outputs[0]
    if graphs.is_op(node, "Conv", "ConvTranspose"):
        values = graphs.sizes(output if node.op_type == "Conv" else source)
        return 2 * math.prod(values) * math.prod(graphs.sizes(weight))
    return 2 * rows_per_picture(source) * math.prod(graphs.sizes(output)) * math.prod(graphs.sizes(source)[-1:])


def rows_per_picture(value: ir.Value) -> int:
    """A transformer folds its tokens into the batch before each linear layer."""
    node = value.producer()
    if node and (graphs.is_op(node, "Gemm", *_PLUMBING) or operator_of(node).is_elementwise):
        return rows_per_picture(next((each for each in graphs.operands(node) if each.producer()), graphs.operand(node)))
    if node is None or not graphs.is_op(node, "Reshape") or not all(graphs.sizes(value)):
        return 1
    source = graphs.operand(node)
    if (mover := source.producer()) and graphs.is_op(mover, "Transpose"):  # it may have put the pictures second
        source = graphs.operand(mover)
    return max(1, math.prod(graphs.sizes(source)) // math.prod(graphs.sizes(value)))


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _flowing_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that depend on the picture, as opposed to weights and shapes."""
    flowing = {value for value in graph.inputs if not value.is_initializer()}
    for node in graph.all_nodes():
        if not graphs.is_op(node, "Shape") and flowing.intersection(node.inputs):
            flowing.update(node.outputs)
    return flowing


def _stored(value: ir.Value) -> ir.Value:
    producer = value.producer()
    return _stored(graphs.operand(producer)) if producer and graphs.is_op(producer, *_PLUMBING) else value


def _aliases(node: ir.Node) -> tuple[str, ...]:
    """ONNX Runtime names a fused kernel after its last value: here, or after the activation that follows."""
    names = [graphs.name_of(node.outputs[0])]
    follower = graphs.sole_consumer(node.outputs[0])
    if follower and graphs.is_op(node, *_WEIGHTED) and graphs.is_op(follower, "Relu", "Clip", "HardSwish", "Sigmoid"):
        names.append(graphs.name_of(follower.outputs[0]))
    return tuple(names)


def _find_blocks(
    graph: ir.Graph, nodes: list[ir.Node], flowing: set[ir.Value]
) -> tuple[list[Block], dict[ir.Node, str]]:
    """A block is what lies between a Concat or Add and the nearest value that all its inputs come through."""
    order = dict.fromkeys(graph.inputs, 0)
    dominator: dict[ir.Value, ir.Value] = {}

    def meet(a: ir.Value, b: ir.Value) -> ir.Value:
        while a is not b:
            a, b = (dominator[a], b) if order[a] > order[b] else (a, dominator[b])
        return a

    blocks: list[Block] = []
    membership: dict[ir.Node, str] = {}
    for node in nodes:
        inputs = [value for value in graphs.operands(node) if value in flowing]
        fork = reduce(meet, inputs)
        for value in node.outputs:
            order[value], dominator[value] = len(order), fork
        is_join = graphs.is_op(node, "Add") or (graphs.is_op(node, "Concat") and graphs.on_channels(node))
        if len(inputs) < 2 or not is_join or f"{UNKNOWN}/" in graphs.name_of(node):
            continue
        members = _between(fork, node, flowing)
        if any(graphs.is_op(member, *_WEIGHTED) for member in members):
            name = graphs.name_of(node).replace(f"/{node.op_type}", "")
            kind = "concat" if node.op_type == "Concat" else "residual"
            shapes = tuple(map(graphs.sizes, inputs))
            blocks.append(Block(name, kind, shapes, graphs.sizes(node.outputs[0]), graphs.name_of(node)))
            membership |= {member: name for member in members if member not in membership}
    return blocks, membership


def _between(fork: ir.Value, join: ir.Node, flowing: set[ir.Value]) -> set[ir.Node]:
    members, pending = {join}, [join]
    while pending:
        for value in graphs.operands(pending.pop()):
            producer = value.producer()
            if value is not fork and value in flowing and producer is not None and producer not in members:
                members.add(producer)
                pending.append(producer)
    return members
