"""How far a search prunes a first stage, and trims a second."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import fmx
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.techniques import two_stages
from fmx.optimizer.techniques.pruning import trimming
from fmx.optimizer.techniques.pruning.strengths import (
    Strengths,
    _best_to_train,
    _harmless_speedup,
    _while_it_pays,
    prune,
)
from fmx.optimizer.techniques.pruning.trimming import make_room
from fmx.optimizer.techniques.resolution import smaller_sizes
from fmx.runtime.model_file import ModelFile
from tests.helpers import arithmetic
from tests.optimizer.searching import loss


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
