"""An ONNX file in memory, with what it says about itself."""

import hashlib
import re
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime as ort

from fmx.core.card import CARD_KEY, Card, parse_card
from fmx.core.errors import FmxError, first_line
from fmx.core.files import ARTIFACTS, StrPath, existing_file
from fmx.runtime.engines.wheels import check_single_wheel

DEFAULT_MODEL = ARTIFACTS / "model.onnx"
EDGE_MODEL = Path(__file__).parent / "bundled" / "edge.onnx"
LAYERS_KEY = "fmx.layers"


class Layer(msgspec.Struct, frozen=True, array_like=True):
    """One row of the layer table. The file carries the table, so that the profiler needs no onnx package."""

    name: str
    op: str
    shape: tuple[int, ...]  # of the output, without the batch
    parameters: int
    flops: int
    block: str = ""  # the Inception or residual block that holds it
    aliases: tuple[str, ...] = ()  # names that ONNX Runtime may give its fused kernel


def default_model() -> Path:
    return DEFAULT_MODEL if DEFAULT_MODEL.exists() else EDGE_MODEL


class ModelFile:
    """Holds the bytes, so that every session runs the same model even if the file is replaced meanwhile.

    Reading the card takes a session. With `cpu_threads`, that session is a real one, kept so as not to load twice.
    """

    def __init__(self, path: StrPath | None = None, content: bytes | None = None, cpu_threads: int = 0) -> None:
        check_single_wheel()
        ort.disable_telemetry_events()
        self.path = default_model() if path is None else Path(path)
        self.content = existing_file(self.path, "model").read_bytes() if content is None else content
        options = self.session_options(cpu_threads or 1)
        if not cpu_threads:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            session = ort.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            raise FmxError(f"{self.path} is not a whole, valid ONNX model: {ort_message(error)}") from error
        self.spare_sessions = {cpu_threads: session} if cpu_threads else {}  # by thread count
        self._metadata = session.get_modelmeta().custom_metadata_map
        try:
            self.card: Card | None = parse_card(self._metadata[CARD_KEY]) if CARD_KEY in self._metadata else None
        except FmxError as error:
            raise FmxError(f"cannot use {self.path}: {error}") from error
        inputs, output = session.get_inputs(), session.get_outputs()[0]
        if len(inputs) != 1 or inputs[0].type != "tensor(float)" or not inputs[0].shape:
            raise FmxError(f"{self.path} must have exactly one input, a float32 batch")
        self.input_name: str = inputs[0].name
        self.output_name: str = output.name
        self.fixed_batch, *sizes = (size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape)
        self.declared_shape: tuple[int | None, ...] = tuple(sizes)
        self.declared_output: tuple[int | str | None, ...] = tuple(output.shape[1:])

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The input's shape without the batch."""
        if self.card and self.card.preprocessing:
            return self.card.preprocessing.shape
        if None in self.declared_shape:
            raise FmxError(f"{self.path} does not fix its input size; give it one, as fmx optimize --size does")
        return tuple(size or 0 for size in self.declared_shape)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def layers(self) -> list[Layer]:
        try:
            return msgspec.json.decode(self._metadata.get(LAYERS_KEY, "[]"), type=list[Layer])
        except msgspec.DecodeError as error:
            raise FmxError(f"the layer table of {self.path} is damaged ({error})") from error

    def random_batch(self, size: int) -> np.ndarray:
        return np.random.default_rng(size).random((size, *self.input_shape), np.float32)

    def session_options(self, threads: int) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = 4  # failures come back as exceptions
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.path.parent))
        return options


def ort_message(error: BaseException) -> str:
    """Drop the status code and the C++ source locations from one of ONNX Runtime's errors."""
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ (.*?\)( const)? )?|\[with .*?\] "
    return first_line(RuntimeError(re.sub(noise, "", " ".join(str(error).split()))))
