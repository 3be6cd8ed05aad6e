"""The search's decisions. Speed is stood in for by file size, since a test must not depend on the clock."""

from pathlib import Path

import onnx
import onnx_ir as ir
import pytest

import fmx
from fmx.data.data_folders import SAMPLE
from fmx.export.parity import compare
from fmx.optimizer.budget import Loss
from fmx.optimizer.search import _fastest_first
from fmx.optimizer.trials import Candidate, Trials
from fmx.runtime.engines.session import Session
from fmx.runtime.model_file import ModelFile
from tests.helpers import COLOURS, colour_folders, colour_graph, noisy_sample, save_idx


def stand_in_clock(monkeypatch, milliseconds):
    def time(_, candidates, seconds):
        for candidate in candidates:
            candidate.ms = milliseconds(len(candidate.file.content))

    monkeypatch.setattr(Trials, "time", time)


@pytest.fixture
def smaller_is_faster(monkeypatch):
    stand_in_clock(monkeypatch, lambda size: size / 1e5)


@pytest.mark.usefixtures("smaller_is_faster")
def test_pruning_keeps_the_budget_on_unseen_pictures(small, cli):
    save_idx(save_idx("data", *noisy_sample(6)), *noisy_sample(5, seed=1), split="t10k")
    result = cli(
        "optimize", "-m", small[1].path, "--data", "data", "--max-drop", 3, "-o", "fast.onnx", "--html", "a.html"
    )
    assert "fmx infer -m fast.onnx" in result.out.splitlines()[-1] and "<svg" in Path("a.html").read_text()
    card = ModelFile("fast.onnx").card
    assert any(step.startswith("prune") for step in card.steps) and card.measured["optimize"]["charged"] <= 3
    assert fmx.evaluate("data", "fast.onnx").top1 >= fmx.evaluate("data", small[1].path).top1 - 0.03
    model = onnx.load("fast.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.graph.input[0].name, model.graph.output[0].name) == ("input", "logits")
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.usefixtures("smaller_is_faster")
def test_too_few_pictures_fall_back_to_quantization_and_say_how_many_are_needed(small, cli):
    result = cli("optimize", "-m", small[1].path, "--max-drop", 2, "-o", "fast.onnx", "--json")
    assert "needs about 1000 pictures" in result.err and result.records[0]["chosen"].startswith("INT8")
    assert compare(small[0], Session(ModelFile("fast.onnx"), "cpu")).passed


@pytest.mark.usefixtures("smaller_is_faster")
def test_an_impossible_budget_keeps_fp32(small, cli):
    save_idx("unlabelled", noisy_sample(1)[0])
    result = cli("optimize", "-m", small[1].path, "--data", "unlabelled", "--max-drop", 0, "-o", "fast.onnx")
    assert "keeping FP32" in result.err and ModelFile("fast.onnx").card.precision == "fp32"


def test_a_slower_candidate_is_never_chosen(small, monkeypatch):
    stand_in_clock(monkeypatch, lambda size: 1e7 / size)
    assert fmx.optimize(small[1].path, SAMPLE, "fast.onnx", max_drop=50, prune=False).chosen.name == "original"


def test_of_equally_fast_candidates_the_most_faithful_is_chosen():
    timed = {"rough": (10.0, 0.3), "faithful": (10.1, 0.1), "slow": (11, 0.0)}
    candidates = [Candidate(name, None, choice=Loss(1, 0, 0, 0, error), ms=ms) for name, (ms, error) in timed.items()]
    assert [each.name for each in _fastest_first(candidates)] == ["faithful", "rough", "slow"]


@pytest.mark.parametrize(("target", "precision"), [("cuda", "fp16"), ("tensorrt", "fp16"), ("tensorrt", "int8")])
def test_gpu_targets_are_held_to_the_budget(small, target, precision):
    result = fmx.optimize(small[1].path, SAMPLE, "gpu.onnx", max_drop=3, target=target, precision=precision)
    assert (result.card.target, result.card.precision) == (target, precision)
    assert ("merge-siblings" in result.card.steps) == (target == "cuda")
    assert result.chosen.confirmation.drop <= 3
    assert compare(small[0], Session(ModelFile("gpu.onnx"), "cpu")).passed


def test_someone_elses_file_gets_a_card():
    ir.save(colour_graph(), "foreign.onnx")
    fmx.optimize(
        "foreign.onnx", colour_folders("data", count=12), labels=COLOURS, preprocessing={"mean": [0], "std": [1]}
    )
    assert fmx.evaluate("data", "foreign.fast.onnx").top1 == 1


def test_refusals(small, cli):
    save_idx("test-only", *noisy_sample(1), split="t10k")
    cli("optimize", "-m", small[1].path, "--data", "test-only").assert_fails("only a test split")
    cli("optimize", "-m", small[1].path, "-o", small[1].path).assert_fails("also an input")
    cli("optimize", "--max-drop", "nan").assert_fails("--max-drop", status=2)
