"""An earlier end, and an answer midway."""

import re
from dataclasses import replace

import pytest
from torch import nn

import fmx
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.techniques import two_stages
from fmx.optimizer.techniques.early_exit import answer_midway, end_early
from fmx.optimizer.trials import Trials
from fmx.runtime.model_file import ModelFile
from tests import shapes
from tests.helpers import arithmetic
from tests.optimizer.searching import biased, loss


@pytest.mark.usefixtures("with_test_split", "layers_cost_their_flops")
def test_a_network_ends_early_where_its_last_layers_add_nothing(shapes_model, data, monkeypatch):
    module, idle = shapes_model[0], [nn.Conv2d(64, 64, 3, padding=1, bias=False) for _ in range(3)]
    for layer in idle:
        nn.init.dirac_(layer.weight)
    network = nn.Sequential(*module[:12], *(each for layer in idle for each in (layer, nn.ReLU())), *module[12:])
    padded = fmx.export_model(network, "padded.onnx", preprocessing=shapes.RECIPE, labels=shapes.NAMES).path
    monkeypatch.setitem(TECHNIQUES, "cpu", [end_early])
    result = fmx.optimize(padded, data, "o.onnx")
    assert [each.op for each in ModelFile.read("o.onnx").layers].count("Conv") == 4
    assert result.test.changed < 0.2


@pytest.mark.usefixtures("with_test_split", "layers_cost_their_flops")
def test_with_no_room_for_a_first_stage_the_network_answers_midway(shapes_model, data, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [two_stages.plans, answer_midway])
    # An exit that shares the work fits in this bound, and one that repeats it does not.
    bound = 1.1 * arithmetic(ModelFile.read(shapes_model[1]))
    result = fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=bound)
    assert "then the rest" in result.chosen.name and result.speedup(result.chosen) > 1.1
    assert result.test.drop < 0.5
    fmx.calibrate("o.onnx", data, "calibrated.onnx")
    assert loss("o.onnx", "calibrated.onnx") == 0


@pytest.mark.usefixtures("layers_cost_their_flops")
@pytest.mark.parametrize(("joined_ms", "winner"), [(10.2, "quick; then FP32"), (12, "then the rest")])
def test_a_network_answers_midway_only_if_the_joined_pair_overruns(
    shapes_model, data, clock, monkeypatch, joined_ms, winner
):
    def milliseconds(file):
        steps = " ".join(file.card.steps)
        if file.card.second_stage:
            return joined_ms if "quick" in steps else 10.1
        return 0.1 if "quick" in steps else 6 if "end early" in steps else 10

    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("quick", 2.5), two_stages.plans, answer_midway])
    clock(milliseconds)
    result = fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=11.5)
    assert winner in result.chosen.name
    assert any("up to" in each.name for each in result.candidates) == (joined_ms > 11.5)


@pytest.mark.usefixtures("layers_cost_their_flops")
@pytest.mark.parametrize(
    ("faulty", "whole"), [("quicker", "FP32"), ("tiny", "quicker"), ("quicker, up to|tiny", "FP32")]
)
def test_an_answer_midway_outlasts_a_quicker_pair_that_fails(shapes_model, data, clock, monkeypatch, faulty, whole):
    singles = [biased("quicker", 0), biased("tiny", 1)]
    monkeypatch.setitem(TECHNIQUES, "cpu", [*singles, two_stages.plans, answer_midway])

    def milliseconds(file):
        steps = " ".join(file.card.steps)
        if file.card.second_stage:
            return 10.1
        return 2.5 if "tiny" in steps else 5 if "end early" in steps else 8 if "quicker" in steps else 10

    clock(milliseconds)
    loss_of, risk_of, risks = Trials.loss, Trials.risk, {"tiny": 1, "quicker": 0.001}
    monkeypatch.setattr(Trials, "risk", lambda self, each: risk_of(self, each) + risks.get(each.name, 0))
    monkeypatch.setattr(
        Trials,
        "loss",
        lambda self, each, *rest: replace(
            loss_of(self, each, *rest), **dict.fromkeys(("expected", "drop"), 5.0 * bool(re.search(faulty, each.name)))
        ),
    )
    chosen = fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=11.5).chosen
    assert chosen.name.startswith(f"two stages: {whole}, up to")


@pytest.mark.usefixtures("layers_cost_their_flops")
def test_a_network_answers_midway_only_if_it_has_time_to_spare_for_the_exit(shapes_model, data, clock, monkeypatch):
    def milliseconds(file):
        steps = " ".join(file.card.steps)
        whole = 9.5 if "quicker" in steps else 10
        return whole + 0.1 if file.card.second_stage else 5 if "end early" in steps else whole

    clock(milliseconds)
    risk_of = Trials.risk
    monkeypatch.setattr(Trials, "risk", lambda self, each: risk_of(self, each) + 0.2 * (each.name == "quicker"))
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("quicker", 0), answer_midway])
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name.startswith("two stages: quicker, up to")
