import pytest

from tests import shapes
from tests.helpers import save_idx


@pytest.fixture
def data():
    for seed, (split, count) in enumerate({"train": 1200, "val": 800, "t10k": 6000}.items()):
        save_idx("data", *shapes.draw(count, seed), split=split)
    return "data"
