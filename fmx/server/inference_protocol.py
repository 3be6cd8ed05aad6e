"""The Open Inference Protocol's infer messages, with the binary tensor and classification extensions."""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from fmx.core.errors import FmxError, LimitError
from fmx.runtime.scoring import Scoring

HEADER_LENGTH = "inference-header-content-length"

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Parameters(msgspec.Struct):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: _Count = 0
    shared_memory_region: str | None = None


class _Input(msgspec.Struct):
    name: str
    shape: list[_Count]
    datatype: str
    data: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] = []
    id: str | None = None
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class Signature(msgspec.Struct, frozen=True):
    model: str
    input: str
    shape: tuple[int, ...]
    output: str
    labels: Sequence[str]
    scoring: Scoring = Scoring()


class Reply(msgspec.Struct, frozen=True):
    """How the caller wants its answer."""

    id: str | None
    binary: bool
    classes: int  # 0 for the raw logits


def parse_request(
    body: bytes, header_length: str | None, signature: Signature, max_batch: int
) -> tuple[np.ndarray, Reply]:
    if header_length is not None and not (
        header_length.isdecimal() and len(header_length) < 12 and int(header_length) <= len(body)
    ):
        raise FmxError("Inference-Header-Content-Length must be a number no larger than the body")
    if header_length is not None and not int(header_length):
        return _raw_tensor(body, signature.shape, max_batch), Reply(None, binary=True, classes=0)
    split = len(body) if header_length is None else int(header_length)
    try:
        request = msgspec.json.decode(memoryview(body)[:split], type=_Request)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise FmxError(f"bad request: {error}") from error
    if [each.name for each in request.inputs] != [signature.input]:
        raise FmxError(f"the model takes one input, named {signature.input!r}")
    if [each.name for each in request.outputs] not in ([], [signature.output]):
        raise FmxError(f"the model has one output, named {signature.output!r}")
    wanted = request.outputs[0].parameters if request.outputs else _Parameters()
    if wanted.shared_memory_region or request.inputs[0].parameters.shared_memory_region:
        raise FmxError("shared memory is not supported")
    binary = request.parameters.binary_data_output if wanted.binary_data is None else wanted.binary_data
    tensor = _tensor(request.inputs[0], memoryview(body)[split:], signature.shape, max_batch)
    return tensor, Reply(request.id, binary, wanted.classification)


def _raw_tensor(body: bytes, shape: tuple[int, ...], max_batch: int) -> np.ndarray:
    """A request with no JSON at all is the input's bytes, and their number gives the batch."""
    batch, rest = divmod(len(body), 4 * math.prod(shape))
    if rest or not batch:
        raise FmxError(
            f"a raw request must be FP32 of shape {[-1, *shape]}: a multiple of {4 * math.prod(shape)} bytes"
        )
    given = _Input("", [batch, *shape], "FP32", parameters=_Parameters(binary_data_size=len(body)))
    return _tensor(given, memoryview(body), shape, max_batch)


def _tensor(given: _Input, raw: memoryview, shape: tuple[int, ...], max_batch: int) -> np.ndarray:
    if given.datatype != "FP32" or tuple(given.shape[1:]) != shape or not given.shape[0]:
        raise FmxError(f"the input must be FP32 of shape {[-1, *shape]}")
    if given.shape[0] > max_batch:
        raise LimitError(f"the batch is over the limit of {max_batch}")
    count = math.prod(given.shape)
    if not len(given.data):
        if not given.parameters.binary_data_size == len(raw) == 4 * count:
            raise FmxError(f"the input needs `data`, or a binary_data_size of {4 * count} and just that many bytes")
        values = np.frombuffer(raw, "<f4")
    else:
        values = _numbers(bytes(given.data), count)
        if values.size != count or raw:
            raise FmxError(f"`data` must hold {count} numbers, with no bytes after the JSON")
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise FmxError("the input holds NaN or infinite values")
    return values.astype(np.float32, copy=False).reshape(given.shape)


def _numbers(text: bytes, count: int) -> np.ndarray:
    """Count before parsing, since a few kilobytes of gzip can hold millions of lists."""
    lists = text.count(b"[")
    if text.count(b",") != count - 1 or lists > 3 * count + 1:
        raise FmxError(f"`data` must hold {count} numbers")
    try:
        return np.array(msgspec.json.decode(text, type=list[float] if lists == 1 else list[list[list[list[float]]]]))
    except (msgspec.DecodeError, ValueError) as error:
        raise FmxError("`data` must be a flat or evenly nested list of numbers") from error


def format_response(logits: np.ndarray, reply: Reply, signature: Signature) -> tuple[bytes, int | None]:
    """Return the body, and the length of its JSON part if binary data follows."""
    output: dict[str, Any] = {"name": signature.output, "datatype": "FP32", "shape": logits.shape}
    if reply.classes:
        if logits.shape[1] != len(signature.labels):  # one score for two classes
            logits = signature.scoring.confidences(logits)
        order = np.argsort(-logits, axis=1, kind="stable")[:, : min(reply.classes, logits.shape[1])]
        texts = [f"{row[i]:f}:{i}:{signature.labels[i]}" for row, best in zip(logits, order, strict=True) for i in best]
        output |= {"datatype": "BYTES", "shape": order.shape, "data": texts}
        raw = b"".join(struct.pack("<I", len(encoded)) + encoded for encoded in map(str.encode, texts))
    else:
        output["data"], raw = logits.ravel().tolist(), logits.astype("<f4").tobytes()
    if reply.binary:
        del output["data"]
        output["parameters"] = {"binary_data_size": len(raw)}
    message = {"model_name": signature.model, "model_version": "1", "outputs": [output]}
    header = msgspec.json.encode(message | ({} if reply.id is None else {"id": reply.id}))
    return (header + raw, len(header)) if reply.binary else (header, None)
