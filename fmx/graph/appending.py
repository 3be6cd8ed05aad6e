"""Adding a few named steps to the end of a graph."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs


class Appender:
    """Call it with an operator and its inputs. An array or a number among them becomes a constant."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._graph, self._prefix, self._count = graph, prefix, 0

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        self._count += 1
        name = f"{self._prefix}{op_type} {self._count}"
        values = [self._value(each, f"{name}.{index}") for index, each in enumerate(inputs)]
        node = ir.node(op_type, values, attributes, name=name)
        node.outputs[0].name = f"{name}:out"
        self._graph.append(node)
        return node.outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self("Cast", value, to=int(dtype))

    def _value(self, given: Any, name: str) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        return graphs.new_constant(self._graph, name, array.astype(np.float32) if array.dtype.kind == "f" else array)


def as_output(value: ir.Value, name: str, *shape: int | str | ir.SymbolicDim) -> ir.Value:
    value.name, value.shape, value.type = name, ir.Shape(shape), ir.TensorType(ir.DataType.FLOAT)
    return value
