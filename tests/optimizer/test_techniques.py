"""What single techniques propose: refits, sizes, INT8 and training."""

from unittest.mock import Mock

import numpy as np
import pytest
from torch import nn

import fmx
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.techniques import quantization, training, two_stages
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.resolution import _leader, smaller_sizes
from fmx.optimizer.trials import Trials
from fmx.optimizer.workbench import Workbench
from tests import shapes
from tests.optimizer.searching import biased, make_unlucky


def test_a_cut_network_gets_its_last_layer_refitted(shapes_model, data, monkeypatch):
    def refitted(bench, draft):
        skewed = next(biased("skewed", 3)(bench, draft))
        yield skewed
        yield finished(bench, draft.changed(skewed.graph, name="refitted")).candidate
        return draft

    monkeypatch.setitem(TECHNIQUES, "cpu", [refitted])
    *_, skewed, mended = fmx.optimize(shapes_model[1], data, "o.onnx").candidates
    assert skewed.choice.changed > 5 and mended.choice.changed == 0


@pytest.mark.parametrize("activation", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_fit_aims_at_logits_that_a_last_softmax_has_not_bent(shapes_model, data, monkeypatch, activation):
    def note(bench, draft):
        seen.extend([bench.wanted(draft, 16), bench.outputs(draft.graph, bench.trials.splits.calibration)[:16]])
        yield from ()
        return draft

    seen, network = [], nn.Sequential(shapes_model[0], activation)
    fmx.export_model(network, "m.onnx", preprocessing=shapes.RECIPE, labels=shapes.NAMES)
    monkeypatch.setitem(TECHNIQUES, "cpu", [note])
    fmx.optimize("m.onnx", data, "o.onnx")
    wanted, raw = seen
    np.testing.assert_allclose(wanted, raw - raw.mean(axis=1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize(("first_ms", "is_shrunk"), [(0.36, True), (0.98, False)])
def test_a_smaller_size_leads_if_later_cuts_could_make_it_fit(
    shapes_model, data, clock, monkeypatch, first_ms, is_shrunk
):
    settled = []

    def note(bench, draft):
        settled.append(draft)
        yield from ()
        return draft

    monkeypatch.setitem(TECHNIQUES, "cpu", [smaller_sizes, note])
    monkeypatch.setattr(Trials, "passed_on", lambda *_: 0.3)
    monkeypatch.setattr(Workbench, "forecast", lambda _, each: 9 * (each.departure == "fitted" and not each.stages))
    clock(lambda file: first_ms if "shrink" in " ".join(file.card.steps) else 1)
    fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=1.08)
    assert bool(settled[0].names) == is_shrunk


@pytest.mark.parametrize(("larger_ms", "winner"), [(0.47, "larger"), (0.8, "smaller")])
def test_a_size_goes_lower_for_the_latency_bound_only_if_no_cuts_could_make_it_fit(monkeypatch, larger_ms, winner):
    times, shares = {"whole": 0.95, "larger": larger_ms, "smaller": 0.28}, {"larger": 0.27, "smaller": 0.55}

    def plans(_, first, *rest):
        times[plan := Mock(**{"stages.second": "whole"})] = times[first] + shares[first] * times["whole"]
        slowest[plan] = times[first] + times["whole"]
        return [plan]

    slowest, whole = {}, Mock(stages=None)
    times[whole] = times["whole"]
    monkeypatch.setattr(two_stages, "_quickest_plans", plans)
    bench = Mock(budget=0.5, latency_bound=1, one_stage=False, forecast=lambda each: 0 if each is whole else 9)
    bench.trials = Mock(ms=times.get, slowest_ms=slowest.get)
    drafts = [Mock(candidate=each, earlier=()) for each in (whole, "larger", "smaller")]
    assert _leader(bench, *drafts).candidate == winner


def test_int8_is_rounded_another_way_if_the_confirmation_refuses_the_first(shapes_model, data, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [quantization.int8])
    monkeypatch.setattr(Trials, "risk", lambda *_: 0.0)
    monkeypatch.setattr(Trials, "ms", lambda _, each: 3 if "INT8" in each.name else 10)
    assert len(fmx.optimize(shapes_model[1], data, "o.onnx").candidates) == 3
    make_unlucky(monkeypatch, "light clipping")
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name == "INT8, least squares"


def test_training_wins_back_what_was_cut(shapes_model, data, monkeypatch):
    monkeypatch.setattr("fmx.training.tuning._MOST_EPOCHS", 6)
    monkeypatch.setitem(TECHNIQUES, "cpu", [smaller_sizes, training.train])
    result = fmx.optimize(shapes_model[1], data, "o.onnx", minutes=5, max_drop=1)
    changed = {each.name: each.choice.changed for each in result.candidates}
    trained = next(name for name in changed if "trained" in name)
    assert changed[trained] < changed[trained.replace("trained, ", "")]


def test_training_refuses_an_operator_whose_gradient_is_unknown(data):
    network = nn.Sequential(nn.Conv2d(1, 4, 32), nn.Softplus(), nn.Flatten())
    fmx.export_model(network, "m.onnx", preprocessing=shapes.RECIPE)
    with pytest.raises(fmx.FmxError, match="gradient of Softplus"):
        fmx.optimize("m.onnx", data, minutes=1)
