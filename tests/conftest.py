import os

import pytest
from hypothesis import settings

import fmx  # first, so that telemetry is off before any library loads
from fmx.data.labels import FASHION_MNIST
from tests import helpers, shapes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
def shapes_model(tmp_path_factory):
    """A network that was trained on pictures which no test draws again: the module and its file."""
    module, path = shapes.trained_network(), tmp_path_factory.mktemp("shapes") / "shapes.onnx"
    return module, fmx.export_model(module, path, preprocessing=shapes.RECIPE, labels=shapes.NAMES).path
