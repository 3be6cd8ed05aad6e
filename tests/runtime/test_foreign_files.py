"""Someone else's ONNX file: what it says about itself is followed, in every command."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmx
from fmx.runtime.model_file import ModelFile
from tests.helpers import COLOURS, colour_folders, graph, save_colour_model, swatch

UNIT = {"mean": 0, "std": 1}
MEAN = "p = GlobalAveragePool(x) f = Flatten(p)"
USUAL = "(float[N,3,8,8] x) => (float[N,3] y)"
CONSTANTS = {"byte": np.float32(255), "row": np.array([1, 3]), "back": np.array([2, 1, 0])}

# Each gives the mean of each colour, from 0 to 1: the signature, the body, the metadata, and the flags that it needs.
FILES = {
    "nhwc": (
        "(float[N,8,8,3] i) => (float[N,3] y)",
        f"x = Transpose<perm=[0,3,1,2]>(i) {MEAN} y = Identity(f)",
        {},
        UNIT,
    ),
    "float16": ("(float16[N,3,8,8] i) => (float16[N,3] y)", f"x = Cast<to=1>(i) {MEAN} y = Cast<to=10>(f)", {}, UNIT),
    "uint8": ("(uint8[N,3,8,8] i) => (float[N,3] y)", f"x = Cast<to=1>(i) {MEAN} y = Div(f, byte)", {}, None),
    "trailing ones": ("(float[N,3,8,8] x) => (float[N,3,1,1] y)", "y = GlobalAveragePool(x)", {}, UNIT),
    "second output": ("(float[N,3,8,8] x) => (float[N,192] e, float[N,3] f)", f"e = Flatten(x) {MEAN}", {}, UNIT),
    "fixed batch": ("(float[1,3,8,8] x) => (float[1,3] y)", "p = GlobalAveragePool(x) y = Reshape(p, row)", {}, UNIT),
    "bgr bytes": (
        USUAL,
        f"{MEAN} g = Gather<axis=1>(f, back) y = Div(g, byte)",
        {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"},
        None,
    ),
}


def save(signature, body, metadata):
    model = graph(signature, body, **CONSTANTS)
    model.metadata_props.update(metadata)
    ir.save(model, "m.onnx")
    return "m.onnx"


@pytest.mark.parametrize("kind", FILES)
def test_it_runs_and_is_optimized(kind):
    *file, recipe = FILES[kind]
    described = {"labels": COLOURS, "preprocessing": recipe}
    optimized = fmx.optimize(save(*file), colour_folders("data", count=12), **described).path
    for classifier in (fmx.Classifier("m.onnx", **described), fmx.Classifier(optimized)):
        red, blue = classifier.predict([swatch("red"), swatch("blue")])
        assert (red.label, blue.label) == ("red", "blue") and red.confidence == pytest.approx(np.e / (np.e + 2), 1e-3)


@pytest.mark.parametrize("names", ["{0: 'red', 1: 'green', 2: 'blue'}", '["red", "green", "blue"]', "red,green,blue"])
def test_class_names_in_the_metadata(names):
    assert (
        fmx.Classifier(save(USUAL, f"{MEAN} y = Identity(f)", {"names": names}), preprocessing=UNIT).labels == COLOURS
    )


def test_logits_that_look_like_probabilities_still_get_a_softmax():
    path = save(USUAL, f"{MEAN} s = ReduceSum(f, axis) y = Div(f, s)".replace("ReduceSum(f, axis)", "ReduceSum(f)"), {})
    assert fmx.Classifier(path, labels=COLOURS, preprocessing=UNIT).predict(swatch("red"))[0].confidence < 0.6


def test_statistics_on_the_wrong_scale_are_refused_with_the_right_ones(colours):
    with pytest.raises(fmx.FmxError, match=r"0\.\.255 scale.*--mean 0\.485 --std 0\.229"):
        fmx.Classifier(colours, preprocessing={"mean": 123.675, "std": 58.395})


@pytest.mark.parametrize(
    ("signature", "body", "cause"),
    [
        ("(float[N,3,8,8] x) => (float[N,3,8,8] y)", "y = Relu(x)", "not one score per class"),
        ("(float[N,3,8,8] x) => (int64[N,1] y)", f"{MEAN} y = ArgMax<axis=1>(f)", "no floating-point scores"),
        ("(float[N,3] x) => (float[N,3] y)", "y = Relu(x)", "not a batch of pictures"),
        ("(float[N,3] x, float[N,3] z) => (float[N,3] y)", "y = Add(x, z)", "2 inputs"),
    ],
)
def test_a_refusal_names_the_true_cause(signature, body, cause):
    with pytest.raises(fmx.FmxError, match=cause):
        fmx.Classifier(save(signature, body, {}), labels=COLOURS, preprocessing=UNIT)


def test_a_conversion_that_changes_the_outputs_is_never_written():
    """This graph adds up its whole batch, which is harmless only while that is one picture."""
    path = save("(float[1,3,8,8] x) => (float[1,3] y)", f"{MEAN} s = ReduceSum(f) y = Mul(f, s)", {})
    with pytest.raises(fmx.FmxError, match=r"differs by .* dynamic batch"):
        fmx.optimize(path, colour_folders("data", count=12), "out.onnx", labels=COLOURS, preprocessing=UNIT)
    assert not Path("out.onnx").exists()


def test_a_file_that_spent_a_budget_does_not_get_another():
    with pytest.raises(fmx.FmxError, match="budget already"):
        fmx.optimize(save_colour_model("m.onnx", approximate=True), colour_folders("data", count=12))


def test_reading_a_card_opens_no_session(colours, monkeypatch):
    monkeypatch.delattr("onnxruntime.InferenceSession")
    assert ModelFile.read(colours).card.labels == COLOURS


@given(st.integers(0, 600), st.binary(max_size=8))
def test_damaged_bytes_are_read_or_refused(colours, at, noise):
    content = colours.read_bytes()
    try:
        assert ModelFile.from_bytes(content[:at] + noise + content[at + 1 :], "m.onnx").input.shape
    except fmx.FmxError as error:
        assert "m.onnx" in str(error)
