import subprocess
import sys

import pytest

import fmx
from fmx.runtime.engines import openvino
from tests.helpers import COLOURS, swatch


def test_the_same_file_gives_the_same_answers_and_layer_times(small, colours, cli):
    classifier = fmx.Classifier(colours, "openvino")
    assert tuple(each.label for each in classifier.predict([swatch(c) for c in COLOURS] * 30)) == COLOURS * 30
    flags = "--device", "openvino", "--batch", 2, "--seconds", 0.02, "--layers", "--json"
    record = cli("profile", small[1].path, *flags).records[0]
    assert record["provider"] == "OpenVINO" and any(layer["flops"] and layer["ms"] for layer in record["layers"])


def test_it_is_binding_when_named(colours, monkeypatch):
    monkeypatch.setattr(openvino, "_core", openvino._core.__wrapped__)
    monkeypatch.setattr(openvino, "find_spec", lambda _: None)
    with pytest.raises(fmx.FmxError, match=r"cannot use openvino.*\[openvino\]"):
        fmx.Classifier(colours, "openvino")


def test_its_telemetry_is_never_loaded(colours):
    script = "import sys, fmx; fmx.Classifier(sys.argv[1], 'openvino'); assert 'openvino_telemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, colours], check=True)
