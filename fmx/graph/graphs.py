"""Small questions and edits on onnx-ir graphs, shared by the passes, the pruner and the quantizer."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from fmx.core.errors import FmxError
from fmx.graph.operators import operator_of

OPSET, IR_VERSION = 18, 10
MAX_MODEL_BYTES = 2_000_000_000
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    if name not in node.attributes:
        return default
    value = node.attributes[name].value
    return tuple(value) if isinstance(value, list | tuple) else value


def set_integers(node: ir.Node, **attributes: Iterable[int]) -> None:
    for name, values in attributes.items():
        node.attributes[name] = ir.AttrInt64s(name, [int(value) for value in values])


def window(node: ir.Node) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the kernel shape, strides, dilations and pads of a 2-D convolution or pool."""
    kernel = attribute(node, "kernel_shape") or weights(node)[0].shape[2:]
    strides, gaps = (np.array(attribute(node, name, (1, 1))) for name in ("strides", "dilations"))
    return np.array(kernel), strides, gaps, np.array(attribute(node, "pads", (0, 0, 0, 0)))


def overhang(
    size: np.ndarray, out_size: np.ndarray, kernel: np.ndarray, strides: np.ndarray, gaps: np.ndarray, begin: np.ndarray
) -> np.ndarray:
    """Return how far the last window reaches past the input's end, by axis. It is negative if it stops short."""
    return (out_size - 1) * strides + (kernel - 1) * gaps + 1 - size - begin


def constant(node: ir.Node, index: int) -> np.ndarray | None:
    """Return an input's array, or None if it is absent or computed."""
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def sizes(value: ir.Value) -> tuple[int, ...]:
    """Return a shape without its batch, with 0 for each unknown size."""
    return tuple(size if isinstance(size, int) else 0 for size in (value.shape or ())[1:])


def channel_count(value: ir.Value) -> int:
    """Return the size of axis 1, or 0 if there is none or it is unknown."""
    return sizes(value)[0] if sizes(value) else 0


def sole_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def on_channels(node: ir.Node) -> bool:
    """Say whether a Concat or Split works on axis 1."""
    axis, rank = attribute(node, "axis", 0), len(sizes(node.outputs[0])) + 1
    return bool(axis == 1 or (rank > 1 and axis == 1 - rank))


def is_plain_max_pool(node: ir.Node) -> bool:
    """Say whether this is a 2-D MaxPool that states its padding and gives no indices."""
    is_plain = len(node.outputs) == 1 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    return is_op(node, "MaxPool") and is_plain and len(attribute(node, "kernel_shape")) == 2


def has_weights(node: ir.Node) -> bool:
    """Say whether this is a 2-D Conv or a plain Gemm whose weight and bias are constants."""
    weight = constant(node, 1) if is_op(node, "Conv", "Gemm") else None
    if weight is None or any(constant(node, index) is None for index in range(2, len(operands(node)))):
        return False
    if node.op_type == "Conv":
        return weight.ndim == 4 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    bias = constant(node, 2)
    is_unscaled = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    is_linear = attribute(node, "transB") == 1 and not attribute(node, "transA")
    return is_unscaled and is_linear and (bias is None or bias.shape == weight.shape[:1])


def weights(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight, outputs first, and the bias, which is zero if absent."""
    weight, bias = constant(node, 1), constant(node, 2)
    assert weight is not None
    return weight, np.zeros(len(weight), weight.dtype) if bias is None else bias


def set_weights(node: ir.Node, weight: np.ndarray, bias: np.ndarray) -> None:
    """Give the node weights of its own, so that any node it shared them with is unaffected."""
    assert node.graph is not None
    node.resize_inputs(3)
    for index, (kind, array) in enumerate((("weight", weight), ("bias", bias)), start=1):
        old = node.inputs[index]
        node.replace_input_with(index, None)
        if old is not None and not old.uses() and not old.is_graph_output():
            node.graph.initializers.pop(name_of(old), None)
        node.replace_input_with(index, new_constant(node.graph, f"{node.name}.{kind}", array.astype(np.float32)))


def new_constant(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    name = next(candidate for n in count() if (candidate := f"{name}.{n}" if n else name) not in graph.initializers)
    tensor = ir.tensor(np.asarray(array, order="C"), name=name)
    value = ir.Value(
        name=name, const_value=tensor, shape=ir.Shape(tensor.shape.numpy()), type=ir.TensorType(tensor.dtype)
    )
    graph.register_initializer(value)
    return value


def insert(before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any) -> ir.Value:
    """Add a node with one output, and return that output."""
    node = ir.node(op_type, inputs, attributes, name=name)
    node.outputs[0].name = f"{name}:out"
    before.prepend(node)
    return node.outputs[0]


def copy_before(before: ir.Node, model: ir.Node, source: ir.Value, name: str) -> ir.Value:
    """Add a node that does to `source` what `model` does to its own first input."""
    return insert(before, model.op_type, [source, *model.inputs[1:]], name, **model.attributes)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Put `new` in the place of `old`. The name moves too: verification finds a value by its name."""
    new.name, old.name = old.name, f"{old.name}:replaced"
    new.shape, new.type = old.shape, old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def same_activation(nodes: Sequence[ir.Node | None]) -> bool:
    def signature(node: ir.Node | None) -> object:
        if node is None or not operator_of(node).is_monotonic:
            return None
        limits = [constant(node, index) for index, value in enumerate(node.inputs) if index and value is not None]
        if any(limit is None for limit in limits):
            return None
        return node.op_type, tuple(value is None for value in node.inputs), repr(limits), repr(node.attributes)

    signatures = {signature(node) for node in nodes}
    return len(signatures) == 1 and None not in signatures


def tidy(model: ir.Model) -> ir.Model:
    """Drop dead nodes, restore the order, make names unique, and fill in missing shapes."""
    for step in (common.RemoveUnusedNodesPass, common.TopologicalSortPass, common.NameFixPass):
        step()(model)
    common.ShapeInferencePass(strict_mode=False)(model)
    return model


def up_to(model: ir.Model, value: ir.Value) -> ir.Model:
    """Return a copy of the part that computes `value`."""
    return ir.Model(ir.convenience.extract(model.graph, list(model.graph.inputs), [value]), ir_version=model.ir_version)


def forget_shapes(model: ir.Model) -> None:
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def serialize(model: ir.Model) -> bytes:
    constants = [value.const_value for value in model.graph.initializers.values() if value.const_value]
    if sum(tensor.nbytes for tensor in constants) > MAX_MODEL_BYTES:
        raise FmxError("the model's weights are over 2 GB, which is more than one ONNX file can hold")
    return ir.to_proto(model).SerializeToString()


def deserialize(content: bytes) -> ir.Model:
    return ir.from_proto(onnx.load_from_string(content))
