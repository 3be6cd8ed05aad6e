import shutil

import pytest


@pytest.fixture
def data(shapes_data):
    return shutil.copytree(shapes_data, "data")
