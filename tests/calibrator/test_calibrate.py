from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import fmx
from fmx.graph import graphs
from fmx.graph.packing import pack, unpack
from fmx.runtime.model_file import ModelFile
from tests import shapes
from tests.helpers import ROOT, colour_folders, rows_of, sample, save_idx

RNG = np.random.default_rng(0)
OWN = shapes.draw(1500, 77)[0]
STRIPES = [np.tile(np.repeat(RNG.integers(256, size=8, dtype=np.uint8), 4), (32, 1)) for _ in range(40)]
BLANKS = [np.full((48, 64, 3), level, np.uint8) for level in range(0, 256, 15)]
NOISE = list(RNG.integers(256, size=(40, 32, 32), dtype=np.uint8))


def marked(classifier, pictures):
    return np.mean([each.unknown for each in classifier.predict(list(pictures))])


@pytest.mark.parametrize("form", ["fp32", "int8", "two stages", "whole batch"])
def test_the_file_knows_its_own_pictures_and_keeps_its_answers(shapes_files, shapes_data, form):
    original = fmx.Classifier(shapes_files[form])
    result = fmx.calibrate(shapes_files[form], shapes_data, "once.onnx")
    onnx.checker.check_model(result.path, full_check=True)
    for device in ("cpu", "openvino"):
        calibrated = fmx.Classifier(result.path, device)
        assert 0.02 < marked(calibrated, OWN) < 0.09
        assert marked(calibrated, BLANKS) == 1
        assert marked(calibrated, STRIPES) > 0.85
        assert marked(calibrated, NOISE) > 0.5  # its own pictures are mostly noise; the bundled model must mark all
    before, after = (each.predict(list(OWN)) for each in (original, fmx.Classifier(result.path)))
    assert [each.index for each in before] == [each.index for each in after] and before[0].unknown is None

    again = fmx.calibrate(result.path, shapes_data, "twice.onnx", keep=70)
    assert marked(fmx.Classifier(again.path), OWN) == pytest.approx(0.3, abs=0.06)
    assert len(ModelFile.read(again.path).layers) == len(ModelFile.read(result.path).layers)
    assert again.temperature == pytest.approx(result.temperature)


def test_confidences_become_honest(shapes_model, shapes_data, cli):
    file = ModelFile.read(shapes_model[1])
    model = unpack(file)
    graphs.set_weights(model.graph[-1], *(0.3 * each for each in graphs.weights(model.graph[-1])))
    Path("timid.onnx").write_bytes(pack(model, file.card, "timid.onnx").content)
    record = cli("calibrate", "-m", "timid.onnx", "--data", shapes_data, "--json").records[0]
    before, after = (fmx.evaluate(shapes_data, path).calibration_error for path in ("timid.onnx", record["model"]))
    assert before > 0.2 and after < 0.02 and record["test"]["error_after"] < 0.025
    assert str(shapes_data).encode() not in Path(record["model"]).read_bytes()

    Image.fromarray(BLANKS[3]).save("blank.png")
    Image.fromarray(OWN[0]).save("own.png")
    lines = cli("infer", "blank.png", "own.png", "-m", record["model"], "--csv", "a.csv").out.splitlines()
    assert ["unknown" in line for line in lines] == [True, False]
    assert [row["unknown"] for row in rows_of("a.csv")] == ["true", "false"]

    kept = fmx.optimize(record["model"], shapes_data, "fast.onnx", max_drop=0)
    assert kept.card.calibration is None and len(ModelFile.read("fast.onnx").header.outputs) == 1


def test_unlabelled_and_too_few_pictures(cli, shapes_model, colours):
    result = cli("calibrate", "-m", shapes_model[1], "--data", save_idx("plain", OWN[:300]), "-o", "a.onnx", "--json")
    assert result.records[0]["temperature"] == 1 and "no labels" in result.err
    cli("calibrate", "-m", colours, "--data", colour_folders("few"), "-o", "b.onnx").assert_fails("at least 40")
    cli("calibrate", "-m", colours, "--data", "few", "--keep", 0.95).assert_fails("95", status=2)
    assert not Path("b.onnx").exists()


def test_the_bundled_model_is_calibrated():
    classifier = fmx.Classifier()
    boot = classifier.predict(ROOT / "artifacts/sample.png")[0]
    assert boot.confidence > 0.97 and boot.unknown is False
    assert marked(classifier, BLANKS) == marked(classifier, NOISE) == 1
    scenes = [Image.fromarray(RNG.integers(256, size=(5, 7, 3), dtype=np.uint8)).resize((320, 240)) for _ in range(20)]
    on_white = [np.pad(255 - each, 9, constant_values=255) for each in sample().pictures.read(0, 200)]
    assert marked(classifier, scenes) == 1 and marked(classifier, on_white) < 0.05
