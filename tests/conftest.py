import gc
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

import fmx  # first, so that telemetry is off before any library loads
from fmx.data.labels import FASHION_MNIST
from fmx.optimizer.trials import Trials
from tests import helpers, shapes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    """PyTorch's modules are a million objects, which each full collection would walk again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    def use(milliseconds):
        monkeypatch.setattr(
            Trials, "time", lambda _, candidates, seconds: {each: milliseconds(each.file) for each in candidates}
        )

    use(helpers.arithmetic)
    return use


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""
    from fmx.cli.main import run

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return helpers.Result(status, *capsys.readouterr())

    return invoke


@pytest.fixture(scope="session")
def googlenet(tmp_path_factory):
    """The export of the bundled GoogLeNet."""
    return fmx.export_checkpoint(path=tmp_path_factory.mktemp("googlenet") / "model.onnx")


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A model file that says whether a picture is red, green or blue."""
    return helpers.save_colour_model(tmp_path_factory.mktemp("colours") / "colours.onnx")


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A small Inception classifier, fitted to the sample: the module and its export."""
    module = helpers.fitted_small_network()
    path = tmp_path_factory.mktemp("small") / "small.onnx"
    return module, fmx.export_model(module, path, preprocessing=helpers.SMALL_RECIPE, labels=FASHION_MNIST)


@pytest.fixture(scope="session")
def shapes_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes data")
    for seed, (split, count) in enumerate({"train": 1200, "val": 800, "t10k": 6000}.items()):
        helpers.save_idx(folder, *shapes.draw(count, seed), split=split)
    return folder


@pytest.fixture(scope="session")
def shapes_files(shapes_model, tmp_path_factory):
    """The shapes model in each form that `optimize` writes."""
    return shapes.in_each_form(shapes_model[1], tmp_path_factory.mktemp("forms"))


@pytest.fixture(scope="module")
def browser():
    """Chromium, whose camera shows a moving green pattern."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    camera = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=camera)


@pytest.fixture(scope="session")
def shapes_model(tmp_path_factory):
    """A network that was trained on pictures which no test draws again: the module and its file."""
    module, path = shapes.trained_network(), tmp_path_factory.mktemp("shapes") / "shapes.onnx"
    return module, fmx.export_model(module, path, preprocessing=shapes.RECIPE, labels=shapes.NAMES).path


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "-o", folder, helpers.ROOT], check=True, capture_output=True
    )
    return next(folder.iterdir())
