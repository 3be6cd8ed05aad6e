"""An ONNX file in memory, with what it says about itself."""

import hashlib
import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from fmx.core.card import CARD_KEY, Activation, Card, parse_card
from fmx.core.errors import FmxError
from fmx.core.files import ARTIFACTS, StrPath, existing_file
from fmx.runtime.onnx_header import Header, Port

DEFAULT_MODEL = ARTIFACTS / "model.onnx"
EDGE_MODEL = Path(__file__).parent / "bundled" / "edge.onnx"
LAYERS_KEY, BLOCKS_KEY = "fmx.layers", "fmx.blocks"
UNKNOWN = "unknown"  # the output of a calibrated file that is above 0 for a picture unlike its own
CLOSE_CALLS = "gate/close "  # the prefix of the nodes that pick them for a second stage

_INPUT_TYPES = ("float32", "float16", "float64", "uint8")
ACTIVATIONS: dict[str, Activation] = {"Softmax": "softmax", "LogSoftmax": "log-softmax", "Sigmoid": "sigmoid"}
_VALUE_KEEPERS = (
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout", "Clip",
    "QuantizeLinear", "DequantizeLinear",
)  # fmt: skip

Row = TypeVar("Row")


class Layer(msgspec.Struct, frozen=True, array_like=True):
    """One row of the layer table. The file carries the table, so that a device needs no onnx package to show it."""

    name: str
    op: str
    shape: tuple[int, ...]  # of the output, without the batch
    parameters: int
    flops: int
    block: str = ""  # the Inception or residual block that holds it
    aliases: tuple[str, ...] = ()  # names that an engine may give its fused kernel


@dataclass(frozen=True)
class Block:
    name: str
    kind: str  # "concat" or "residual"
    branches: tuple[tuple[int, ...], ...]
    shape: tuple[int, ...]
    join: str  # the layer that joins the branches


@dataclass(frozen=True, eq=False)
class ModelFile:
    """Holds the bytes, so that every session runs the same model even if the file is replaced meanwhile."""

    path: Path
    content: bytes
    header: Header
    card: Card | None

    @classmethod
    def read(cls, path: StrPath | None = None) -> "ModelFile":
        """With no path, read the last export, or else the bundled edge model."""
        if path is None:
            path = DEFAULT_MODEL if DEFAULT_MODEL.exists() else EDGE_MODEL
        if path == DEFAULT_MODEL and not DEFAULT_MODEL.exists():
            raise FmxError(f"model {path} does not exist; make it with fmx export, or pass another with -m")
        return cls.from_bytes(existing_file(path, "model").read_bytes(), path)

    @classmethod
    def from_bytes(cls, content: bytes, path: StrPath) -> "ModelFile":
        try:
            header = Header(content)
            card = parse_card(header.metadata[CARD_KEY]) if CARD_KEY in header.metadata else None
        except ValueError as error:
            cure = "; fmx export makes one from a checkpoint" if content.startswith(b"PK") else ""
            raise FmxError(f"{path} is not a whole, valid ONNX model: {error}{cure}") from error
        except FmxError as error:
            raise FmxError(f"cannot use {path}: {error}") from error
        if len(header.inputs) != 1 or not header.outputs:
            raise FmxError(f"{path} has {len(header.inputs)} inputs, and fmx runs models with one input and an output")
        if header.inputs[0].dtype not in _INPUT_TYPES or not header.inputs[0].shape:
            raise FmxError(f"the input of {path} must be a batch of {', '.join(_INPUT_TYPES)} with a declared shape")
        return cls(Path(path), content, header, card)

    def with_card(self, card: Card) -> "ModelFile":
        return replace(self, card=card)

    @property
    def input(self) -> Port:
        return self.header.inputs[0]

    @property
    def fixed_batch(self) -> int | None:
        return self.input.shape[0]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The input's shape without the batch."""
        if self.card and self.card.preprocessing:
            return self.card.preprocessing.shape
        if None in self.input.shape[1:]:
            raise FmxError(f"{self.path} does not fix its input size; give it one, as fmx optimize --size does")
        return tuple(size or 0 for size in self.input.shape[1:])

    @cached_property
    def output(self) -> Port:
        """The scores: of the outputs that fit the labels, one that is named as scores are, or else the first."""
        labels = len(self.card.labels) if self.card else 0

        def likeness(port: Port) -> tuple[bool, ...]:
            is_named = (
                re.search("logit|score|prob|softmax", port.name, re.IGNORECASE) and "aux" not in port.name.lower()
            )
            width = row_width(port)
            return port.dtype.startswith("float"), width == labels, width != 0, bool(is_named)

        return max((port for port in self.header.outputs if port is not self.unknown), key=likeness)

    @cached_property
    def unknown(self) -> Port | None:
        is_calibrated = self.card and self.card.calibration
        return next((port for port in self.header.outputs[1:] if is_calibrated and port.name == UNKNOWN), None)

    @cached_property
    def outputs(self) -> list[Port]:
        """Those that fmx reads."""
        return [self.output, self.unknown] if self.unknown else [self.output]

    @cached_property
    def activation(self) -> Activation:
        """What the graph has already done to its logits."""
        if self.card and self.card.activation:
            return self.card.activation
        makers = {name: node for node in self.header.nodes() for name in node.outputs}
        value, is_logarithm = self.output.name, False
        while (node := makers.pop(value, None)) and node.op_type in (*_VALUE_KEEPERS, "Log"):
            value, is_logarithm = node.inputs[0], is_logarithm or node.op_type == "Log"
        found = ACTIVATIONS.get(node.op_type, "none") if node else "none"
        if is_logarithm:
            return "log-softmax" if found == "softmax" else "none"
        return found

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def layers(self) -> list[Layer]:
        return self._table(LAYERS_KEY, list[Layer])

    @property
    def blocks(self) -> list[Block]:
        return self._table(BLOCKS_KEY, list[Block])

    def _table(self, key: str, rows: type[list[Row]]) -> list[Row]:
        try:
            return msgspec.json.decode(self.header.metadata.get(key, "[]"), type=rows)
        except msgspec.DecodeError as error:
            raise FmxError(f"the layer table of {self.path} is damaged ({error})") from error


def row_width(port: Port) -> int | None:
    """Count an output's values for one picture: None if that is undeclared, and 0 if they are not one row."""
    sizes = [size for size in port.shape[1:] if size != 1]
    if not port.shape or None in sizes:
        return None if len(sizes) <= 1 else 0
    return math.prod(filter(None, sizes)) if len(sizes) <= 1 else 0
