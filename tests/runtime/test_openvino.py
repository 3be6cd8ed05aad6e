import subprocess
import sys

import numpy as np
import pytest

import fmx
from fmx.runtime.engines import openvino
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile
from tests.helpers import COLOURS, swatch


def test_the_same_file_gives_the_same_answers_and_layer_times(small, colours, cli):
    classifier = fmx.Classifier(colours, "openvino")
    assert tuple(each.label for each in classifier.predict([swatch(c) for c in COLOURS] * 30)) == COLOURS * 30
    flags = "--device", "openvino", "--batch", 2, "--seconds", 0.02, "--layers", "--json"
    record = cli("profile", small[1].path, *flags).records[0]
    assert record["provider"] == "OpenVINO" and any(layer["flops"] and layer["ms"] for layer in record["layers"])


def test_each_picture_gets_its_own_row_at_any_batch_size_and_is_left_unchanged(small):
    model = ModelFile.read(small[1].path)
    ours, reference = open_session(model, "openvino", exact=True), open_session(model, "cpu")
    for size in (1, 7, 8, 19, 1):
        batch = random_batch(model, size)
        batch.flags.writeable = size != 19
        np.testing.assert_allclose(ours.run(batch), reference.run(random_batch(model, size)), atol=1e-3)
        np.testing.assert_array_equal(batch, random_batch(model, size))


def test_it_is_binding_when_named(colours, monkeypatch):
    monkeypatch.setattr(openvino, "_core", openvino._core.__wrapped__)
    monkeypatch.setattr(openvino, "find_spec", lambda _: None)
    with pytest.raises(fmx.FmxError, match=r"cannot use openvino.*\[openvino\]"):
        fmx.Classifier(colours, "openvino")


def test_its_telemetry_is_never_loaded(colours):
    script = "import sys, fmx; fmx.Classifier(sys.argv[1], 'openvino'); assert 'openvino_telemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, colours], check=True)
