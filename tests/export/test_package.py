"""Packaged models, used as apps use them: from Python, C++ and a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from PIL import Image

import fmx
from fmx.core.card import Card, Preprocessing
from fmx.export.packaging import packager
from fmx.export.packaging.whole_pipeline import whole_pipeline
from fmx.graph.graphs import serialize
from fmx.graph.packing import pack
from tests import shapes
from tests.helpers import ROOT, graph, save_colour_model

WEB_RUNTIME = ROOT / ".venv/web/node_modules"
CPP_RUNTIME = Path(os.environ.get("ORT", ROOT / ".venv/onnxruntime-cpp"))


@pytest.mark.parametrize(
    "recipe",
    [
        Preprocessing(
            channels=3, size=(12, 12), resize="short-side", crop=0.875, filter="bicubic", mean=(0.2, 0.4, 0.6)
        ),
        Preprocessing(channels=3, size=(9, 14), resize="short-side", crop=0.8, crop_rounds_down=True, order="bgr"),
        Preprocessing(channels=1, size=(16, 10), std=(0.5,)),
        Preprocessing(channels=3, size=(8, 8), filter="nearest", layout="nhwc"),
    ],
    ids=str,
)
def test_the_graph_gives_the_model_the_pixels_that_fmx_does(recipe):
    count = int(np.prod(recipe.shape))
    model = graph(f"(float[N,{','.join(map(str, recipe.shape))}] x) => (float[N,{count}] y)", "y = Flatten(x)")
    file = pack(model, Card(labels=tuple(map(str, range(count))), preprocessing=recipe, task="multi-label"), "m.onnx")
    session, classifier = ort.InferenceSession(serialize(whole_pipeline(file))), fmx.Classifier(file)
    rng, gaps = np.random.default_rng(0), []
    for height, width in rng.integers(5, 90, (40, 2)):
        pictures = rng.integers(256, size=(2, height, width, 3), dtype=np.uint8)
        expected = [
            [each.confidence for each in sorted(p.top, key=lambda s: s.index)]
            for p in classifier.predict(list(pictures), count)
        ]
        gaps.append(np.abs(session.run(None, {"pixels": pictures})[0] - expected))
    assert np.max(gaps) < 0.002 and np.mean(np.array(gaps) > 1e-5) < 0.02  # a tie may round the other way


@pytest.fixture(scope="module")
def packages(shapes_files, shapes_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    files = shapes_files | {
        "two stages": fmx.calibrate(shapes_files["two stages"], shapes_data, folder / "c.onnx").path
    }
    return {
        form: (fmx.package(files[form], folder / form, data=shapes_data), fmx.Classifier(files[form]))
        for form in ("fp32", "int8", "two stages")
    }


def printed(folder):
    expected = json.loads((folder / "reference.json").read_text())
    return expected["label"], pytest.approx(max(expected["probabilities"]), abs=0.02), bool(expected.get("unknown"))


def parsed(line):
    label, confidence, *rest = line.split()
    return label, float(confidence), rest == ["unknown"]


def test_the_python_example(packages):
    for result, classifier in packages.values():
        assert result.images == 1000 and result.agreement >= 0.995
        example = re.search("(?s)```python\n(.*?)```", (result.path / "README.md").read_text())[1]
        assert example == (result.path / "classify.py").read_text()
        line = subprocess.check_output([sys.executable, "classify.py", "reference.png"], cwd=result.path, text=True)
        best = classifier.predict(result.path / "reference.png")[0]
        assert parsed(line) == printed(result.path) == (best.label, best.confidence, bool(best.unknown))
    assert json.loads((result.path / "card.json").read_text())["labels"] == list(shapes.NAMES)


@pytest.mark.skipif(not (CPP_RUNTIME.is_dir() and shutil.which("c++")), reason="needs make test-tools, or $ORT")
def test_the_cpp_example(packages):
    folder = packages["two stages"][0].path
    commands = re.search("(?s)```sh\n(.*?)```", (folder / "README.md").read_text())[1]
    line = subprocess.check_output(["sh", "-ec", commands], cwd=folder, env=os.environ | {"ORT": str(CPP_RUNTIME)})
    assert parsed(line.decode()) == printed(folder)


@pytest.mark.skipif(not WEB_RUNTIME.is_dir(), reason="needs make test-tools")
@pytest.mark.parametrize("form", ["fp32", "int8", "two stages"])
def test_the_page_classifies_pictures_and_the_camera(packages, browser, form):
    result, classifier = packages[form]
    installed = json.loads((WEB_RUNTIME / "onnxruntime-web/package.json").read_text())["version"]
    assert installed == packager.WEB_RUNTIME
    (result.path / "node_modules").symlink_to(WEB_RUNTIME)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=result.path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.route(lambda url: url.startswith("http") and "//127.0.0.1:" not in url, lambda route: route.abort())
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        for number, pixels in enumerate([*shapes.draw(8, 5)[0], np.zeros((9, 9), np.uint8)]):
            Image.fromarray(pixels).resize((64, 64)).save(f"{number}.png")
            page.set_input_files("#file", f"{number}.png")
            label, _, confidence = page.locator("#result:visible tr").first.inner_text().split("\t")
            best = classifier.predict(f"{number}.png")[0]
            assert (label, float(confidence[:-1])) == (best.label, pytest.approx(100 * best.confidence, abs=3))
            assert page.inner_text("#status").startswith("Unknown") == bool(best.unknown)
        page.click("#camera")
        page.locator("#result:visible").wait_for()
        assert page.inner_text("#name") == "Camera" and page.inner_text("#status").endswith(shapes.NAMES)
        page.close()
        server.shutdown()


def test_a_graph_that_disagrees_is_not_written(cli, colours, monkeypatch):
    wrong = fmx.Classifier(colours, preprocessing={"order": "bgr"}).model
    monkeypatch.setattr(packager, "whole_pipeline", lambda _: whole_pipeline(wrong))
    cli("package", "-m", colours, "-o", "app").assert_fails("agrees with fmx infer on", "nothing was written")
    assert not list(Path("app").iterdir())


def test_with_no_data_close_calls_are_no_obstacle_but_wrong_resizing_is(shapes_files, monkeypatch):
    assert fmx.package(shapes_files["two stages"], "app").agreement == 1
    wrong = fmx.Classifier(shapes_files["int8"], preprocessing={"filter": "nearest"}).model
    monkeypatch.setattr(packager, "whole_pipeline", lambda _: whole_pipeline(wrong))
    with pytest.raises(fmx.FmxError, match="levels off"):
        fmx.package(shapes_files["int8"], "other")


def test_what_the_graph_cannot_do_is_stated_and_an_apps_files_are_safe(cli, colours):
    assert "garment" in cli("package", "-o", "app").err and "garment framing" in Path("app/README.md").read_text()
    hostile = save_colour_model("m.onnx", labels=("</script><b>", "g", "b"))
    assert (
        cli("package", "-m", hostile, "-o", "app").status == 0
        and "</script><b>" not in Path("app/index.html").read_text()
    )
    Path("README.md").write_text("mine")
    cli("package", "-m", colours, "-o", ".").assert_fails("its own README.md")
    cli("package", "-m", colours, "-o", "other", "--filter", "lanczos").assert_fails("--filter bicubic")
