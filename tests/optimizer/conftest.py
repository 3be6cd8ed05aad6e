import pytest

from fmx.optimizer.trials import Trials
from fmx.runtime.stages import SECOND_STAGE


def arithmetic(file, int8_cost=0.4):
    """Stands in for time, since a test must not depend on the clock."""
    card, weight = file.card, 1 if file.card.precision == "fp32" else int8_cost
    share = card.second_stage.share if card.second_stage else 0
    return (
        0.01
        + weight * sum(each.flops * (share if each.name.startswith(SECOND_STAGE) else 1) for each in file.layers) / 1e6
    )


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    def use(milliseconds):
        monkeypatch.setattr(
            Trials, "time", lambda _, candidates, seconds: {each: milliseconds(each.file) for each in candidates}
        )

    use(arithmetic)
    return use
