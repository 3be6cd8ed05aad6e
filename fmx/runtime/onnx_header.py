"""What an ONNX file says about itself, read from its bytes.

A session would load every weight to tell this, and a device does not have the onnx package. The field numbers are
those of onnx.proto.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

_ELEMENT_TYPES = {1: "float32", 2: "uint8", 3: "int8", 6: "int32", 7: "int64", 10: "float16", 11: "float64"}
_VARINT, _BYTES, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


class Port(NamedTuple):
    """An input or output of the graph."""

    name: str
    dtype: str  # NumPy's name, or "other"
    shape: tuple[int | None, ...]  # with the batch. None is an open size; an undeclared shape is empty


class Node(NamedTuple):
    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]


class Header:
    """Raises ValueError if the bytes are not a whole model."""

    def __init__(self, content: bytes) -> None:
        try:
            model = _fields(memoryview(content))
            self._graph = _fields(model[7][0])
            self.metadata = {_text(entry[1]): _text(entry[2]) for entry in map(_fields, model[14])}
            has_several = len(self._graph[11]) > 1  # old exporters list the weights among the inputs
            weights = {_text(_fields(tensor)[8]) for tensor in self._graph[5] if has_several}
            self.inputs = [port for port in map(_port, self._graph[11]) if port.name not in weights]
            self.outputs = [_port(each) for each in self._graph[12]]
        except (IndexError, KeyError, TypeError) as error:
            raise ValueError("it is cut short, or in another format") from error

    def nodes(self) -> Iterator[Node]:
        for node in map(_fields, self._graph[1]):
            inputs, outputs = ([_text([name]) for name in node[number]] for number in (1, 2))
            yield Node(_text(node[3]), _text(node[4]), inputs, outputs)


def _port(message: memoryview) -> Port:
    value = _fields(message)
    tensor = _child(_child(value, 2), 1)
    sizes = [_number(_fields(dimension)[1]) for dimension in _child(tensor, 2)[1]]
    shape = tuple(size if 0 < size < 2**63 else None for size in sizes)  # some tools write -1
    return Port(_text(value[1]), _ELEMENT_TYPES.get(_number(tensor[1]), "other"), shape)


def _child(fields: dict[int, list[Any]], number: int) -> dict[int, list[Any]]:
    return _fields(fields[number][0] if fields[number] else memoryview(b""))


def _text(values: list[memoryview]) -> str:
    return str(values[0], "utf-8", "replace") if values else ""


def _number(values: list[int]) -> int:
    return values[0] if values else 0


def _fields(message: memoryview) -> dict[int, list[Any]]:
    """Return one message's values by field number: integers, or views that copy nothing."""
    fields: dict[int, list[Any]] = defaultdict(list)
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type not in (_VARINT, _BYTES):
            position += _FIXED_WIDTHS[wire_type]
            continue
        value, position = _varint(message, position)
        if wire_type == _VARINT:
            fields[number].append(value)
        else:
            fields[number].append(message[position : position + value])
            position += value
    if position > len(message):
        raise IndexError("a field runs past the end")
    return fields


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        value, position = value | (byte & 127) << shift, position + 1
        if byte < 128:
            return value, position
    raise IndexError("a number has no end")
