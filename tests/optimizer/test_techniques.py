"""What single techniques propose: refits, exits, sizes, trimming and training."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

import fmx
from fmx.graph.branches import gates
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.techniques import quantization, training, two_stages
from fmx.optimizer.techniques.blocks import drop_blocks, drop_steady_gates
from fmx.optimizer.techniques.early_exit import answer_midway, end_early
from fmx.optimizer.techniques.pruning import trimming
from fmx.optimizer.techniques.pruning.strengths import (
    Strengths,
    _best_to_train,
    _harmless_speedup,
    _while_it_pays,
    prune,
)
from fmx.optimizer.techniques.pruning.trimming import make_room
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.resolution import _leader, smaller_sizes
from fmx.optimizer.trials import Trials
from fmx.optimizer.workbench import Workbench
from fmx.runtime.model_file import ModelFile
from tests import shapes
from tests.helpers import arithmetic
from tests.optimizer.searching import biased, loss, make_unlucky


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


def test_a_harmless_speedup_counts_only_what_pruning_adds_to_the_loss():
    def harmless(risks, ms=lambda speedup: 1 / speedup):
        bench = SimpleNamespace(budget=1.0, trials=SimpleNamespace(own_risk=risks.get, ms=ms))
        return _harmless_speedup(bench, {speedup: SimpleNamespace(candidate=speedup) for speedup in risks})

    assert harmless({1: 2.1, 2: 2.0, 3: 2.2, 4: 2.4}) == pytest.approx(3.5)
    assert harmless({1: 9.0, 2: 9.0, 3: 9.0}) is None
    assert harmless({1: 1.0, 1.4: 1.5}) is None
    assert harmless({1: 1.0, 1.4: 1.5}, ms={1: 3, 1.4: 1}.get) == pytest.approx(1.22, abs=0.01)


@pytest.mark.parametrize(("bound", "count"), [(20, 5), (11, 7)])
def test_strengths_are_finer_near_the_best_and_wherever_the_latency_bound_limits_them(monkeypatch, bound, count):
    def pruned(speedup):
        strengths.drafts[speedup] = SimpleNamespace(candidate=5 / speedup)
        return 5 / speedup  # a candidate is its own time

    monkeypatch.setattr(f"{prune.__module__}._hoped_ms", lambda _, own, __: own)
    monkeypatch.setattr(f"{prune.__module__}.describe", lambda _: [[]])
    draft = SimpleNamespace(candidate=5, earlier=(), uncut=SimpleNamespace(candidate=10, graph=None))
    strengths = SimpleNamespace(drafts={1: draft}, greatest=10, pruned=pruned)
    trials = SimpleNamespace(ms=float, retime=list)
    times = sorted(_while_it_pays(SimpleNamespace(minutes=None, latency_bound=bound, trials=trials), strengths))
    steps = np.divide(times[1:], times[:-1])
    assert len(times) == count and steps[0] < 1.3 and (steps.max() < 1.3) == (count == 7)


def test_training_starts_from_a_smaller_network_than_pays_without_it(monkeypatch):
    promised = {4.0: 5.0, 2.0: 5.5, 1.0: 9.0}  # by each draft's own time
    monkeypatch.setattr("fmx.optimizer.techniques.pruning.strengths.promised_ms", lambda _, own, __: promised[own])
    bench = SimpleNamespace(one_stage=False, minutes=1, trials=SimpleNamespace(ms=float))
    assert _best_to_train(bench, [SimpleNamespace(candidate=own) for own in promised], []).candidate == 2


@pytest.fixture
def layers_cost_their_flops(monkeypatch):
    monkeypatch.setattr(Workbench, "layer_times", lambda _, each: {x.name: x.flops for x in each.file.layers})


class Residual(nn.Conv2d):
    def forward(self, x):
        return x + super().forward(x).relu()


@pytest.mark.usefixtures("layers_cost_their_flops")
@pytest.mark.parametrize(("promised", "is_dropped"), [(8, False), (7, True)])
def test_a_block_stays_dropped_only_if_that_promises_more(shapes_model, data, monkeypatch, promised, is_dropped):
    def noted(bench, draft):
        settled.append((yield from drop_blocks(bench, draft)))
        return draft

    module, settled = shapes_model[0], []
    network = nn.Sequential(*module[:12], Residual(64, 64, 3, padding=1), *module[12:])
    longer = fmx.export_model(network, "longer.onnx", preprocessing=shapes.RECIPE, labels=shapes.NAMES).path
    monkeypatch.setitem(TECHNIQUES, "cpu", [noted])
    monkeypatch.setattr(two_stages, "promised_ms", lambda _, each, *__: promised if "fewer" in each.name else 7.5)
    fmx.optimize(longer, data, "o.onnx")
    assert settled[0].names == (("1 block(s) fewer",) if is_dropped else ())


class Gated(nn.Conv2d):
    def __init__(self, channels, liveliness):
        super().__init__(channels, channels, 1, bias=False)
        self.gate = nn.Conv2d(channels, channels, 1)
        nn.init.dirac_(self.weight).data *= 2
        nn.init.normal_(self.gate.weight, std=liveliness, generator=torch.Generator().manual_seed(0))

    def forward(self, x):
        return super().forward(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()).relu()


@pytest.mark.usefixtures("layers_cost_their_flops")
def test_a_steady_gate_is_dropped_and_a_lively_one_stays(shapes_model, data, monkeypatch):
    def noted(bench, draft):
        settled.append((yield from drop_steady_gates(bench, draft)))
        return draft

    module, settled = shapes_model[0], []
    network = nn.Sequential(*module[:12], Gated(64, liveliness=3), Gated(64, liveliness=1e-6), *module[12:])
    gated = fmx.export_model(network, "gated.onnx", preprocessing=shapes.RECIPE, labels=shapes.NAMES).path
    monkeypatch.setitem(TECHNIQUES, "cpu", [noted])
    *_, steady, both = fmx.optimize(gated, data, "o.onnx").candidates
    assert steady.choice.changed == 0 < both.choice.changed
    assert settled[0].names == ("1 gate(s) fewer",) and not settled[0].uncut
    assert len(gates(settled[0].graph)) == 1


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


def test_idle_channels_are_also_pruned_at_full_size_for_a_second_stage(shapes_model, data, monkeypatch):
    monkeypatch.setattr("fmx.optimizer.techniques.pruning.strengths._harmless_speedup", lambda *_: 2.0)
    monkeypatch.setattr("fmx.optimizer.techniques.pruning.strengths._MOST_STRENGTHS", 1)
    monkeypatch.setitem(TECHNIQUES, "cpu", [smaller_sizes, prune])
    candidates = fmx.optimize(shapes_model[1], data, "o.onnx", max_drop=1).candidates
    assert any(each.name.startswith("pruned") for each in candidates) and any(" px" in each.name for each in candidates)


@pytest.mark.usefixtures("with_test_split")
def test_where_int8_gains_nothing_the_second_stage_is_pruned_to_fit(shapes_model, data, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [smaller_sizes, prune, make_room, two_stages.plans])
    result = fmx.optimize(shapes_model[1], data, "o.onnx", max_drop=1)
    measured = result.card.measured["optimize"]
    assert "prune" in result.card.steps[-1] and result.card.second_stage
    assert 1.3 * measured["ms_after"] < measured["ms_before"] >= measured["slowest_ms"]
    assert loss(shapes_model[1], "o.onnx") <= 1


def trimmed_at(monkeypatch, spent, foreseen_risk):
    """Return the speedups that trimming tries, where each adds 0.1 to the risk that is `spent` already."""
    times, risks = {"first": 1, "whole": 10, "trimmed": 8}, {"whole": spent, "trimmed": spent + 0.1}
    trials = Mock(ms=lambda each: times.get(each, 3), risk=risks.get)
    strengths = Mock(greatest=5, foreseen_risk=foreseen_risk, **{"pruned.return_value": "trimmed"})
    monkeypatch.setattr(trimming, "Strengths", lambda *_, **__: strengths)
    monkeypatch.setattr(trimming, "quickest_of_all", lambda *_: Mock(**{"stages.first": "first"}))
    monkeypatch.setattr(trimming, "_quickest_that_fits", lambda *_: 10)
    bench = SimpleNamespace(trials=trials, one_stage=False, budget=0.5, latency_bound=10)
    list(make_room(bench, Mock(**{"uncut.candidate": "whole"})))
    return [call.args[0] for call in strengths.pruned.call_args_list]


@pytest.mark.parametrize(("spent", "is_gentler_tried"), [(0, False), (0.15, True)])
def test_trimming_may_risk_only_what_rounding_has_left(monkeypatch, spent, is_gentler_tried):
    first, *later = trimmed_at(monkeypatch, spent, lambda _: 0)
    assert bool(later) == is_gentler_tried and all(each < first for each in later)


@pytest.mark.parametrize(("steepness", "speedup"), [(0, 1.2), (1.9, 1.1), (99, 1.05)])
def test_trimming_starts_where_it_is_foreseen_to_use_up_its_share_of_the_budget(monkeypatch, steepness, speedup):
    assert trimmed_at(monkeypatch, 0, lambda each: steepness * (each - 1)) == [pytest.approx(speedup)]


def test_nothing_is_trimmed_where_two_stages_fit_as_they_are(shapes_model, data, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [smaller_sizes, make_room, two_stages.plans])
    bound = 2 * arithmetic(ModelFile.read(shapes_model[1]))
    result = fmx.optimize(shapes_model[1], data, "o.onnx", max_drop=1, max_latency=bound)
    assert result.card.second_stage and not any("pruned" in each.name for each in result.candidates)


def test_int8_is_rounded_another_way_if_the_confirmation_refuses_the_first(shapes_model, data, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [quantization.int8])
    monkeypatch.setattr(Trials, "risk", lambda *_: 0.0)
    monkeypatch.setattr(Trials, "ms", lambda _, each: 3 if "INT8" in each.name else 10)
    assert len(fmx.optimize(shapes_model[1], data, "o.onnx").candidates) == 3
    make_unlucky(monkeypatch, "light clipping")
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name == "INT8, least squares"


def test_a_strength_that_cuts_the_same_channels_is_not_new(shapes_model, data, monkeypatch):
    def note(bench, draft):
        strengths = Strengths(bench, draft, slightly=True)
        yield strengths.pruned(1.1)
        seen.extend(map(strengths.is_new, (1.1001, strengths.greatest)))
        assert strengths.foreseen_risk(1) == 0 < strengths.foreseen_risk(strengths.greatest)
        return draft

    seen = []
    monkeypatch.setitem(TECHNIQUES, "cpu", [note])
    fmx.optimize(shapes_model[1], data, "o.onnx")
    assert seen == [False, True]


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
