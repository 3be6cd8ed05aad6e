"""The search's decisions, on pictures that are drawn afresh for each purpose."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import fmx
from fmx.data.data_folders import SAMPLE, open_dataset
from fmx.export.parity import compare
from fmx.optimizer.candidates import Candidate
from fmx.optimizer.pictures import Splits
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.techniques import two_stages
from fmx.optimizer.trials import Trials
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from tests import shapes
from tests.helpers import COLOURS, colour_folders, colour_graph, noisy_sample, save_idx
from tests.optimizer.searching import biased, loss, make_unlucky

REAL_CLOCK = Trials.time


@pytest.mark.usefixtures("with_test_split")
def test_two_stages_keep_the_budget_where_the_first_alone_would_not(shapes_model, data, cli):
    module, original = shapes_model
    result = cli("optimize", "-m", original, "--data", data, "--max-drop", 1, "-o", "fast.onnx", "--html", "a.html")
    card, page = ModelFile.read("fast.onnx").card, Path("a.html").read_text()
    measured = card.measured["optimize"]
    assert 0 < card.second_stage.share < 0.6 and measured["slowest_ms"] <= measured["ms_before"]
    assert loss(original, "fast.onnx") == pytest.approx(
        measured["test"]["top1_before"] - measured["test"]["top1_after"]
    )
    assert loss(original, "fast.onnx") <= 1

    confirmed = next(
        line for line in result.out.splitlines() if line.startswith("Confirmed on 800 pictures of data/val")
    )
    assert confirmed.replace(">", "&gt;") in page and 'class="chosen"' in page and ">budget<" in page
    model = onnx.load("fast.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.graph.input[0].name, model.graph.output[0].name) == ("input", "logits")
    assert [each.domain for each in model.opset_import] == [""]

    assert "Two stages" in cli("inspect", "-m", "fast.onnx").out
    for flags in ((), ("--data", data)):
        record = cli("profile", "fast.onnx", "--batch", 1, "--seconds", 0.02, "--layers", "--json", *flags).records[0]
        assert any(layer["name"].startswith("stage2/") and layer["flops"] for layer in record["layers"])
    torch.save(module, "whole.pth")
    cli("verify", "whole.pth", "--trust-pickle", "-m", "fast.onnx").assert_fails("--data")
    for device in ("cpu", "openvino"):
        assert (
            cli("verify", "whole.pth", "--trust-pickle", "-m", "fast.onnx", "--data", data, "--device", device).status
            == 0
        )

    loose = fmx.optimize(original, data, "loose.onnx", max_drop=50, one_stage=True)
    assert loose.card.second_stage is None and loss(original, "loose.onnx") > 1


def test_two_stages_are_timed_on_real_pictures(shapes_files, shapes_data, monkeypatch):
    one, two = (Candidate(form, ModelFile.read(shapes_files[form]), "fitted") for form in ("int8", "two stages"))
    pictures = open_dataset(shapes_data, "train").select(slice(4))
    hard = pictures.tensor(two.file.card.preprocessing)[3:]
    monkeypatch.setattr(
        "fmx.optimizer.trials.timeit", lambda call, number: 0.001 + 0.004 * (call.args[0] == hard).all()
    )
    times = REAL_CLOCK(Trials(one, Splits(*[pictures] * 4, True), "cpu", True, 1), [one, two], 0.2)
    assert times[two] == times[one] == pytest.approx(2)


def test_the_climb_ends_at_the_first_failure_and_gives_each_reason(shapes_model, data, clock, monkeypatch):
    shifts, times = {"fine": 0.01, "slow": 0.02, "bad": 5, "worse": 9}, {"fine": 5, "slow": 7, "bad": 3, "worse": 1}
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased(*each) for each in shifts.items()])
    clock(lambda file: times.get(file.card.steps[-1], 10))
    verdicts = {each.name: each.verdict for each in fmx.optimize(shapes_model[1], data, "o.onnx").candidates}
    assert [verdicts[name].split()[0] for name in shifts] == ["chosen", "a", "forecast", "riskier"]
    with pytest.raises(fmx.FmxError, match="answers in 4 ms"):
        fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=4)


@pytest.mark.parametrize(
    ("departure", "forecast", "chosen"),
    [("rounded", 0.2, "sibling"), ("rounded", 0.3, "FP32"), ("fitted", 0.2, "FP32")],
)
def test_only_a_rounding_far_inside_the_budget_outlives_an_unlucky_one(
    shapes_model, data, clock, monkeypatch, departure, forecast, chosen
):
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("unlucky", 0, departure), biased("sibling", 0, departure)])
    clock(lambda file: 3 if file.card.steps[-1] in ("unlucky", "sibling") else 10)
    monkeypatch.setattr(Trials, "risk", lambda _, each: {"unlucky": 0.1, "sibling": forecast}.get(each.name, 0))
    make_unlucky(monkeypatch, "unlucky")
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name == chosen


def test_pairs_are_built_on_the_rounding_that_the_confirmation_takes(shapes_model, data, clock, monkeypatch):
    singles = [biased("unlucky", 0, "rounded"), biased("sibling", 0.001, "rounded"), biased("first", 2.5)]
    monkeypatch.setitem(TECHNIQUES, "cpu", [*singles, two_stages.plans])
    times = {"unlucky": 4, "sibling": 4.1, "first": 1}
    clock(lambda file: 5.2 if file.card.second_stage else times.get(file.card.steps[-1], 10))
    make_unlucky(monkeypatch, "unlucky")
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name.startswith("two stages: first; then sibling")


def test_the_original_stands_in_for_its_rewritten_self_as_a_second_stage(shapes_model, data, clock, monkeypatch):
    def counted(trials, file, pictures, *rest, **options):
        seen[file.card.steps[-1]] += len(pictures)
        return run(trials, file, pictures, *rest, **options)

    seen, run = Counter(), Trials.run
    monkeypatch.setattr(Trials, "run", counted)
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("first", 2), two_stages.plans])
    clock(lambda file: 11 if file.card.second_stage else 1 if file.card.steps[-1] == "first" else 10)
    result = fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=12)
    assert result.chosen.name.startswith("two stages: first; then FP32")
    assert 0 < seen["plain-branches"] < 10 and seen[result.card.steps[-1]] == result.chosen.confirmation.images


def test_a_second_stage_that_fails_hides_no_pair_with_a_safer_one(shapes_model, data, clock, monkeypatch):
    singles = [biased("safe", 0), biased("unsound", 9), biased("first", 1)]
    monkeypatch.setitem(TECHNIQUES, "cpu", [*singles, two_stages.plans])
    times = {"safe": 8, "unsound": 3, "first": 1}

    def milliseconds(file):
        if file.card.second_stage:
            return 1 + times["safe" if "safe" in file.card.steps[-1] else "unsound"]
        return times.get(file.card.steps[-1], 10)

    clock(milliseconds)
    risk_of, forecasts = Trials.risk, {"safe": 0, "unsound": 0.001, "first": 9}
    monkeypatch.setattr(Trials, "risk", lambda self, each: forecasts.get(each.name) or risk_of(self, each))
    monkeypatch.setattr(Trials, "say", lambda *_: 0.0)
    monkeypatch.setattr(Trials, "own_risk", lambda _, each, margin=0, say=0: (each.name == "first") / (100 + margin))
    result = fmx.optimize(shapes_model[1], data, "o.onnx")
    assert next(each for each in result.candidates if each.name == "unsound").verdict.startswith("charged")
    assert result.chosen.name.startswith("two stages: first; then safe")


@pytest.mark.parametrize(("first_ms", "is_paired"), [(7, True), (9.3, False)])
def test_a_pair_must_be_clearly_faster_than_its_second_stage(
    shapes_model, data, clock, monkeypatch, first_ms, is_paired
):
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("quick", 0), two_stages.plans])
    clock(lambda file: first_ms if file.card.steps[-1] == "quick" else 10 + first_ms if file.card.second_stage else 10)
    monkeypatch.setattr(Trials, "own_risk", lambda _, each, margin=0, say=0: float(each.name == "quick" and not margin))
    assert bool(fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=30).card.second_stage) == is_paired


def test_two_stages_that_the_slowest_picture_rules_out_are_offered(shapes_model, data, clock, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("quick", 2.5), two_stages.plans])
    clock(lambda file: 2 if file.card.steps[-1] == "quick" else 12 if file.card.second_stage else 10)
    bounded = fmx.optimize(shapes_model[1], data, "o.onnx")
    (offer,) = (line.split()[2] for line in bounded.advice if "--max-latency" in line)
    freed = fmx.optimize(shapes_model[1], data, "o.onnx", max_latency=float(offer.rstrip(",")))
    assert bounded.card.second_stage is None and freed.card.second_stage
    assert not any("--max-latency" in line for line in freed.advice)


def test_a_pair_that_overruns_the_bound_once_joined_gives_way_to_another(shapes_model, data, clock, monkeypatch):
    singles = [biased("second", 0), biased("near", 1.5), biased("middling", 2), biased("far", 4)]
    monkeypatch.setitem(TECHNIQUES, "cpu", [*singles, two_stages.plans])
    apart = {"second": 8, "near": 1.6, "middling": 1.45, "far": 1}

    def milliseconds(file):
        if file.card.second_stage:
            return apart[file.card.steps[-2].removeprefix("first stage [").removesuffix("]")] + 8.5
        return apart.get(file.card.steps[-1], 10)

    clock(milliseconds)
    chosen = fmx.optimize(shapes_model[1], data, "o.onnx").chosen
    assert chosen.name.startswith("two stages: middling") and chosen.slowest_ms == 9.95


def test_a_first_stage_that_fails_the_confirmation_gives_way_to_the_next_best(shapes_model, data, clock, monkeypatch):
    singles = [biased("second", 0), biased("misjudged", 50), biased("next", 1)]
    monkeypatch.setitem(TECHNIQUES, "cpu", [*singles, two_stages.plans])
    apart = {"second": 8, "misjudged": 1, "next": 1.2}
    clock(lambda file: 9.5 if file.card.second_stage else apart.get(file.card.steps[-1], 10))
    monkeypatch.setattr(Trials, "say", lambda *_: 0.0)
    monkeypatch.setattr(
        Trials,
        "own_risk",
        lambda _, each, margin=0, say=0: (each.name in ("misjudged", "next")) * (0.1 / (1 + margin) if margin else 9),
    )
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name.startswith("two stages: next; then second")


def test_a_pair_that_fails_hides_none_with_another_first_and_a_riskier_second(shapes_model, data, clock, monkeypatch):
    def pairs(bench, draft):
        safe, quick, misjudged, sound = draft.earlier[1:]
        yield from two_stages.joined(bench, misjudged, safe) + two_stages.joined(bench, sound, quick)
        return draft

    shifts, apart = (
        {"safe": 0, "quick": 0, "misjudged": 50, "sound": 1},
        {"safe": 8, "quick": 7, "misjudged": 1, "sound": 1},
    )
    monkeypatch.setitem(TECHNIQUES, "cpu", [*(biased(*each) for each in shifts.items()), pairs])
    clock(lambda file: 9 if file.card.second_stage else apart.get(file.card.steps[-1], 10))

    def own_risk(_, each, margin=0, say=0):
        return {"safe": 0, "quick": 0.05, "FP32": 0, "original": 0}.get(each.name, 0.01 / (1 + margin) if margin else 9)

    monkeypatch.setattr(Trials, "say", lambda *_: 0.0)
    monkeypatch.setattr(Trials, "own_risk", own_risk)
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name.startswith("two stages: sound; then quick")


def test_a_finished_file_that_is_charged_past_the_budget_gives_way(shapes_model, data, clock, monkeypatch):
    def dearer_at_first(trials, candidate, purpose, plan=None):
        finished.extend(filter(None, [plan]))
        own = loss_of(trials, candidate, purpose, plan)
        return replace(own, expected=5.0, drop=5.0) if finished == [plan] else own

    finished, loss_of = [], Trials.loss
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("second", 0), biased("first", 2), two_stages.plans])
    clock(lambda file: 9.5 if file.card.second_stage else {"second": 8, "first": 1}.get(file.card.steps[-1], 10))
    monkeypatch.setattr(Trials, "loss", dearer_at_first)
    chosen = fmx.optimize(shapes_model[1], data, "o.onnx").chosen
    assert chosen.name == finished[1].name and chosen.charge <= 0.5


def test_a_pair_that_only_seems_to_overrun_the_bound_is_timed_again(shapes_model, data, clock, monkeypatch):
    joined, apart = iter([10.2]), {"second": 9.2, "first": 1}
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("second", 0), biased("first", 2), two_stages.plans])
    clock(lambda file: next(joined, 9.8) if file.card.second_stage else apart.get(file.card.steps[-1], 10))
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.slowest_ms == 9.8


def test_a_second_stage_that_takes_most_of_the_budget_still_gets_a_first(shapes_model, data, clock, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("second", 0), biased("first", 1), two_stages.plans])
    clock(lambda file: 9.5 if file.card.second_stage else {"second": 8, "first": 1.5}.get(file.card.steps[-1], 10))
    risk_of = Trials.risk
    monkeypatch.setattr(Trials, "risk", lambda self, each: 0.4 if each.name == "second" else risk_of(self, each))
    monkeypatch.setattr(Trials, "say", lambda *_: 0.0)
    candidates = fmx.optimize(shapes_model[1], data, "o.onnx").candidates
    assert any("first; then second" in each.name for each in candidates)


def test_a_second_stage_is_tried_alone_before_any_pair_that_it_is_in(shapes_model, data, clock, monkeypatch):
    monkeypatch.setitem(TECHNIQUES, "cpu", [biased("second", 0), biased("first", 50), two_stages.plans])
    clock(lambda file: 6 if file.card.second_stage else {"second": 5, "first": 1}.get(file.card.steps[-1], 10))
    monkeypatch.setattr(Trials, "risk", lambda _, each: 9.0 if each.name == "first" else 0.0)
    assert fmx.optimize(shapes_model[1], data, "o.onnx").chosen.name == "second"  # the pair fails to be confirmed


def test_training_pictures_alone_are_called_that(shapes_model, cli):
    save_idx("train", *shapes.draw(600, 0)), save_idx("other", *shapes.draw(400, 1))
    command = "optimize", "-m", shapes_model[1], "--data", "train", "--no-prune", "-o", "o.onnx"
    assert "may have trained on those" in cli(*command).out
    assert (
        "may have trained" not in (out := cli(*command, "--confirm-data", "other").out)
        and "400 pictures of other" in out
    )
    cli(*command, "--confirm-data", "train").assert_fails("is a training one")


def test_too_few_pictures_confirm_nothing_and_say_how_many_would(small, cli):
    result = cli("optimize", "-m", small[1].path, "-o", "fast.onnx")
    assert "keeping FP32" in result.err and "about 300 pictures, not 120" in result.out
    assert fmx.optimize(small[1].path, None, "fast.onnx", max_drop=3).card.precision == "int8"
    assert compare(small[0], open_session(ModelFile.read("fast.onnx"), "cpu")).passed


def test_a_slower_candidate_is_never_chosen(small, clock):
    clock(lambda file: 1e7 / len(file.content))
    assert fmx.optimize(small[1].path, SAMPLE, "fast.onnx", max_drop=50, prune=False).card.precision == "fp32"


@pytest.mark.usefixtures("with_test_split")
def test_a_file_for_openvino_runs_there(shapes_model, data):
    fmx.optimize(shapes_model[1], data, "o.onnx", target="openvino", prune=False, max_drop=1)
    assert fmx.Classifier("o.onnx").provider == "OpenVINO" and loss(shapes_model[1], "o.onnx") <= 1


@pytest.mark.parametrize(("target", "precision"), [("cuda", "fp16"), ("tensorrt", "fp16"), ("tensorrt", "int8")])
def test_gpu_targets_are_held_to_the_budget(small, target, precision):
    result = fmx.optimize(small[1].path, SAMPLE, "gpu.onnx", max_drop=3, target=target, precision=precision)
    assert (result.card.target, result.card.precision) == (target, precision)
    assert ("merge-siblings" in result.card.steps) == (target == "cuda")
    assert compare(small[0], open_session(ModelFile.read("gpu.onnx"), "cpu")).passed


def test_someone_elses_file_gets_a_card():
    ir.save(colour_graph(), "foreign.onnx")
    fmx.optimize("foreign.onnx", colour_folders("data", count=12), labels=COLOURS, preprocessing={"mean": 0, "std": 1})
    assert fmx.evaluate("data", "foreign.fast.onnx").top1 == 1


def test_refusals(small, cli):
    save_idx("test-only", *noisy_sample(1), split="t10k")
    cli("optimize", "-m", small[1].path, "--data", "test-only").assert_fails("only a test split")
    cli("optimize", "-m", small[1].path, "-o", small[1].path).assert_fails("also an input")
    cli("optimize", "--max-drop", "nan").assert_fails("--max-drop", status=2)


def test_a_file_for_arm_has_signed_activations_and_full_weights(shapes_model, shapes_data):
    result = fmx.optimize(shapes_model[1], shapes_data, "arm.onnx", max_drop=1, target="arm", prune=False)
    model = onnx.load("arm.onnx")
    onnx.checker.check_model(model, full_check=True)
    constants = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer]
    assert not [each for each in constants if each.dtype == np.uint8]
    assert max(each.max() for each in constants if each.dtype == np.int8 and each.ndim == 4) == 127
    assert result.test.changed < 3 and fmx.Classifier("arm.onnx").provider == "CPUExecutionProvider"
