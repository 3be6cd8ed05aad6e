"""One graph from decoded pixels to probabilities. Its first steps mirror data/preprocess.py, to the pixel."""

import numpy as np
import onnx_ir as ir

from fmx.core.card import Preprocessing
from fmx.core.errors import FmxError
from fmx.graph import graphs
from fmx.graph.appending import Appender, as_output
from fmx.graph.packing import unpack
from fmx.runtime.model_file import UNKNOWN, ModelFile, row_width
from fmx.runtime.scoring import Scoring

INPUT, OUTPUT = "pixels", "probabilities"
FITTED = "preprocess/fitted"  # the resized and cropped bytes

_FLOAT, _BYTE, _INTEGER = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT64
_LUMA = np.array([[19595], [38470], [7471]]) / 65536  # Pillow's
_PILLOW = {"antialias": 1, "exclude_outside": 1}
_FILTERS: dict[str, dict[str, object]] = {
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear", **_PILLOW},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, **_PILLOW},
}


def whole_pipeline(file: ModelFile) -> ir.Model:
    assert file.card is not None and file.card.preprocessing is not None
    recipe, model = file.card.preprocessing, unpack(file)
    if recipe.filter not in _FILTERS:
        raise FmxError(
            f"ONNX cannot resize with {recipe.filter}; if fmx eval finds bicubic as good, pass --filter bicubic"
        )
    if file.fixed_batch not in (None, 1):
        raise FmxError(f"{file.path} takes only batches of {file.fixed_batch}; fmx optimize frees its batch")
    graph, batch = model.graph, file.fixed_batch or "batch"
    tensor, scores, *unknown = (*graph.inputs, *graph.outputs)
    tensor.name, scores.name = "replaced input", "replaced output"
    pixels = ir.Value(name=INPUT, shape=ir.Shape([batch, "height", "width", 3]), type=ir.TensorType(_BYTE))
    graph.inputs[0], before = pixels, Appender(graph, "preprocess/")
    fitted = _fitted(before, pixels, recipe)
    fitted.name, fitted.dtype = FITTED, _BYTE
    normalised = _normalised(before, fitted, recipe)
    assert tensor.dtype is not None
    tensor.replace_all_uses_with(normalised if tensor.dtype == _FLOAT else _cast(before, normalised, tensor.dtype))

    after = Appender(graph, "postprocess/")
    sure = _probabilities(after, after("Flatten", after.cast(scores, _FLOAT)), file)
    graph.outputs.clear()
    graph.outputs.append(as_output(sure, OUTPUT, batch, len(file.card.labels)))
    for column in unknown:
        column.name = "strangeness"
        graph.outputs.append(as_output(after("Greater", after("Squeeze", column, [1]), 0.0), UNKNOWN, batch))
        graph.outputs[-1].dtype = ir.DataType.BOOL
    model.metadata_props.clear()  # the card describes another input
    return graphs.tidy(model)


def _fitted(add: Appender, pixels: ir.Value, recipe: Preprocessing) -> ir.Value:
    """Return the resized and cropped bytes, with the channels first."""
    if recipe.channels == 1:
        pixels = _cast(add, add("Floor", add("Add", add("MatMul", add.cast(pixels, _FLOAT), _LUMA), 0.5)), _BYTE)
    planes = add("Transpose", pixels, perm=[0, 3, 1, 2])
    full: tuple[int, int] | ir.Value = recipe.uncropped_size
    sides = add("Shape", pixels, start=1, end=3)
    if recipe.resize == "short-side":
        # Each side, were the other one fitted to its own. The larger of that and its own is the one to take.
        in_proportion = add("Div", add("Mul", sides, recipe.uncropped_size[::-1]), add("Gather", sides, [1, 0]))
        full = add("Max", in_proportion, full)
    # Pillow rounds between its two passes, and takes the height first where that shrinks by over twice as much.
    less_high, less_wide = (add("Gather", add("Sub", sides, full), [axis]) for axis in (0, 1))
    is_height_first = add("Greater", less_high, add("Max", add("Mul", less_wide, 2), 0))
    for size in (add("Where", add("And", is_height_first, [True, False]), full, sides), full):
        sizes = add("Concat", add("Shape", planes, end=2), size, axis=0)
        planes = add("Resize", planes, None, None, sizes, **_FILTERS[recipe.filter])
    spare = add("Div", add("Cast", add("Sub", full, recipe.size), to=int(_FLOAT)), 2.0)
    start = add("Cast", add("Floor" if recipe.crop_rounds_down else "Round", spare), to=int(_INTEGER))
    return add("Slice", planes, start, add("Add", start, recipe.size), [2, 3])


def _normalised(add: Appender, planes: ir.Value, recipe: Preprocessing) -> ir.Value:
    if recipe.order == "bgr" and recipe.channels == 3:
        planes = add("Gather", planes, [2, 1, 0], axis=1)
    mean, std = (np.array(each, np.float32)[:, None, None] for each in (recipe.mean, recipe.std))
    tensor = add("Div", add("Sub", add("Div", add.cast(planes, _FLOAT), 255.0), mean), std)
    tensor = add("Reshape", tensor, [-1, recipe.channels, *recipe.size])  # fixed sizes let an engine plan the rest
    return tensor if recipe.layout == "nchw" else add("Transpose", tensor, perm=[0, 2, 3, 1])


def _cast(add: Appender, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return add("Cast", add("Round", value) if dtype == _BYTE else value, to=int(dtype))


def _probabilities(add: Appender, outputs: ir.Value, file: ModelFile) -> ir.Value:
    """As `Scoring.confidences` does."""
    scoring, logits = Scoring.of(file), outputs
    if scoring.activation in ("softmax", "sigmoid"):
        logits = add("Log", add("Max", outputs, 1e-30))
    if scoring.activation == "sigmoid":
        logits = add("Sub", logits, add("Log", add("Max", add("Sub", 1.0, outputs), np.finfo(np.float32).epsneg)))
    if scoring.temperature != 1:
        logits = add("Div", logits, scoring.temperature)
    if row_width(file.output) == 1 and not scoring.is_multi_label:
        return add("Sigmoid", add("Mul", logits, [-1.0, 1.0]))
    is_each_alone = scoring.is_multi_label or (scoring.activation == "sigmoid" and scoring.temperature == 1)
    return add("Sigmoid", logits) if is_each_alone else add("Softmax", logits, axis=1)
