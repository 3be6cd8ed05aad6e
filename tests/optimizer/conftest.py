import shutil

import pytest

from fmx.optimizer.workbench import Workbench


@pytest.fixture
def data(shapes_data):
    """It has no test split, whose scoring would take much of a short search's time."""
    return shutil.copytree(shapes_data, "data", ignore=shutil.ignore_patterns("t10k*"))


@pytest.fixture
def with_test_split(shapes_data, data):
    shutil.copytree(shapes_data, data, dirs_exist_ok=True)


@pytest.fixture
def layers_cost_their_flops(monkeypatch):
    monkeypatch.setattr(Workbench, "layer_times", lambda _, each: {x.name: x.flops for x in each.file.layers})
