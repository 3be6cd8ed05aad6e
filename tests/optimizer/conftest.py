import shutil

import pytest


@pytest.fixture
def data(shapes_data):
    """It has no test split, whose scoring would take much of a short search's time."""
    return shutil.copytree(shapes_data, "data", ignore=shutil.ignore_patterns("t10k*"))


@pytest.fixture
def with_test_split(shapes_data, data):
    shutil.copytree(shapes_data, data, dirs_exist_ok=True)
