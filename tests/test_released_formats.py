"""Files that a released fmx wrote must open in every later one. Add fixtures for a new version; never replace these."""

import numpy as np
import pytest

import fmx
from fmx.core.card import parse_card
from tests.helpers import COLOURS, ROOT, swatch
from tests.shapes import draw

V1, V2 = ROOT / "tests/fixtures/v1", ROOT / "tests/fixtures/v2"


def assert_whole(path):
    classifier = fmx.Classifier(path)
    assert [each.label for each in classifier.predict(map(swatch, COLOURS))] == list(COLOURS)
    assert classifier.preprocessing.shape == (3, 8, 8) and classifier.card.source.architecture == "resnet"
    assert classifier.card.measured["train"]["seed"] == 0


def test_a_version_1_model_file():
    assert_whole(V1 / "model.onnx")
    assert fmx.Classifier(V1 / "model.onnx").model.layers[0].name == "stages.0.0"


@pytest.mark.parametrize("name", ["checkpoint.pth", "checkpoint.safetensors"])
def test_a_version_1_checkpoint(name):
    assert_whole(fmx.export_checkpoint(V1 / name, "model.onnx").path)


def test_a_version_2_model_file():
    classifier = fmx.Classifier(V2 / "model.onnx")
    assert (classifier.card.version, classifier.card.activation, classifier.preprocessing.order) == (
        2,
        "sigmoid",
        "bgr",
    )
    assert classifier.predict(swatch("yellow"))[0].tags == ["green", "red"]


def test_a_calibrated_version_2_file_of_two_stages():
    classifier = fmx.Classifier(V2 / "calibrated.onnx")
    answers = classifier.predict([*draw(6, 1)[0], np.zeros((32, 32), np.uint8)])
    assert [each.index for each in answers[:6]] == draw(6, 1)[1].tolist()
    assert [each.unknown for each in answers] == [False] * 6 + [True]
    assert classifier.card.second_stage.margin == 1.5 and classifier.scoring.temperature != 1


@pytest.mark.parametrize("name", ["checkpoint.pth", "checkpoint.safetensors"])
def test_a_version_2_checkpoint(name):
    assert_whole(fmx.export_checkpoint(V2 / name, "model.onnx").path)


def test_version_1_said_in_its_steps_that_a_file_was_pruned():
    assert parse_card('{"version": 1, "steps": ["export", "prune (30.0% of FLOPs kept)"]}').approximate
    assert not parse_card('{"version": 1, "steps": ["export"]}').approximate
