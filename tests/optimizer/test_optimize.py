"""The search's decisions. Speed is stood in for by file size, since a test must not depend on the clock."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fmx
from fmx.data.data_folders import SAMPLE
from fmx.export.parity import compare
from fmx.graph import graphs
from fmx.optimizer.confirmation import fastest_first
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.trials import Trials
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from tests import shapes
from tests.helpers import COLOURS, colour_folders, colour_graph, noisy_sample, save_idx


def stand_in_clock(monkeypatch, milliseconds):
    def time(_, candidates, seconds):
        return {candidate: milliseconds(len(candidate.file.content)) for candidate in candidates}

    monkeypatch.setattr(Trials, "milliseconds", time)


@pytest.fixture
def smaller_is_faster(monkeypatch):
    stand_in_clock(monkeypatch, lambda size: size / 1e5)


def test_pruning_keeps_the_budget_on_unseen_pictures(shapes_model, cli, monkeypatch):
    save_idx(save_idx("data", *shapes.draw(2500, 0)), *shapes.draw(8000, 1), split="t10k")
    original = fmx.evaluate("data", shapes_model[1]).top1

    def damage(bench, draft):
        graph = draft.graph.clone()
        weight, bias = graphs.weights(graph.graph[-1])
        graphs.set_weights(graph.graph[-1], weight, bias + np.array([4, 0, 0, 0]))
        yield bench.candidate("damaged", graph, "fp32", ["prune"], "fitted")
        return draft

    monkeypatch.setitem(TECHNIQUES, "cpu", (damage, *TECHNIQUES["cpu"]))
    monkeypatch.setattr(
        Trials,
        "milliseconds",
        lambda _, each, seconds: {c: len(c.file.content) * (c.name != "damaged") + 1 for c in each},
    )

    def loss(budget):
        flags = "--max-drop", budget, "-o", "fast.onnx", "--html", "a.html"
        result = cli("optimize", "-m", shapes_model[1], "--data", "data", *flags)
        assert "fmx infer -m fast.onnx" in result.out.splitlines()[-1] and "<svg" in Path("a.html").read_text()
        return 100 * (original - fmx.evaluate("data", "fast.onnx").top1)

    assert loss(50) > 1.5  # so it is the budget that holds the search back
    assert loss(1.5) <= 1.5 and ModelFile.read("fast.onnx").card.approximate
    model = onnx.load("fast.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.graph.input[0].name, model.graph.output[0].name) == ("input", "logits")
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.usefixtures("smaller_is_faster")
def test_too_few_pictures_fall_back_to_quantization_and_say_how_many_are_needed(small, cli):
    result = cli("optimize", "-m", small[1].path, "--max-drop", 2, "-o", "fast.onnx", "--json")
    assert "needs about 1000 pictures" in result.err and result.records[0]["chosen"].startswith("INT8")
    assert compare(small[0], open_session(ModelFile.read("fast.onnx"), "cpu")).passed


@pytest.mark.usefixtures("smaller_is_faster")
def test_an_impossible_budget_keeps_fp32(small, cli):
    save_idx("unlabelled", noisy_sample(1)[0])
    result = cli("optimize", "-m", small[1].path, "--data", "unlabelled", "--max-drop", 0, "-o", "fast.onnx")
    assert "keeping FP32" in result.err and ModelFile.read("fast.onnx").card.precision == "fp32"


def test_a_slower_candidate_is_never_chosen(small, monkeypatch):
    stand_in_clock(monkeypatch, lambda size: 1e7 / size)
    assert fmx.optimize(small[1].path, SAMPLE, "fast.onnx", max_drop=50, prune=False).card.precision == "fp32"


def test_of_equally_fast_candidates_the_most_faithful_is_chosen():
    errors, times = {"rough": 0.3, "faithful": 0.1, "slow": 0.0}, {"rough": 10.0, "faithful": 10.1, "slow": 11}
    assert fastest_first(errors, times) == ["faithful", "rough", "slow"]


@pytest.mark.parametrize(("target", "precision"), [("cuda", "fp16"), ("tensorrt", "fp16"), ("tensorrt", "int8")])
def test_gpu_targets_are_held_to_the_budget(small, target, precision):
    result = fmx.optimize(small[1].path, SAMPLE, "gpu.onnx", max_drop=3, target=target, precision=precision)
    assert (result.card.target, result.card.precision) == (target, precision)
    assert ("merge-siblings" in result.card.steps) == (target == "cuda")
    assert result.chosen.confirmation.drop <= 3
    assert compare(small[0], open_session(ModelFile.read("gpu.onnx"), "cpu")).passed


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
