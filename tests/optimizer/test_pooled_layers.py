"""INT8 for the layers after a pooling, in a float network."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

import fmx
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.techniques.pooled_layers import int8_after_pooling
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.trials import Trials
from fmx.runtime.engines.devices import open_session
from tests import shapes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(16, 320, 1), SqueezeExcitation(320, 128), nn.Conv2d(320, 16, 1))

    def forward(self, x):
        return x + self.branch(x)


def network(*head):
    torch.manual_seed(0)
    body = nn.Conv2d(1, 16, 3, 4), nn.ReLU(), Block(), nn.Conv2d(16, 256, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    module = nn.Sequential(*body, *head, nn.Linear(160, len(shapes.NAMES))).eval()
    return fmx.export_model(module, "m.onnx", preprocessing=shapes.RECIPE, labels=shapes.NAMES).path


def settled(model, data, monkeypatch):
    """Return the workbench, and the draft that the technique leaves."""

    def note(bench, draft):
        seen.extend([bench, draft])
        yield from ()
        return draft

    seen = []
    monkeypatch.setitem(TECHNIQUES, "cpu", [int8_after_pooling, note])
    fmx.optimize(model, data, "o.onnx", max_drop=5)
    return seen


@pytest.mark.parametrize(
    "head",
    [(nn.Conv2d(256, 160, 1), nn.Hardswish(), nn.Flatten()), (nn.Flatten(), nn.Linear(256, 160), nn.ReLU())],
    ids=["convolution", "linear"],
)
def test_only_the_wide_layers_after_a_pooling_run_in_int8(head, data, clock, monkeypatch):
    clock(lambda file: 9 if file.card.precision == "int8" else 10)
    monkeypatch.setattr(Trials, "risk", lambda *_: 0)
    bench, draft = settled(network(*head), data, monkeypatch)
    batch = bench.tensors(bench.trials.splits.choice)[0]
    expected = open_session(bench.trials.original.file, "cpu").run(batch)
    for candidate in (draft.candidate, finished(bench, draft, faithful=True).candidate):
        session = open_session(candidate.file, "cpu")
        kinds = [kernel.kind for kernel in session.kernels(batch)]
        assert kinds.count("QGemm") == 3 and "QLinearConv" not in kinds
        assert candidate.file.card.precision == "int8" and candidate.name == "INT8 after pooling"
        assert 0 < np.abs(session.run(batch) - expected).max() < 0.02 * np.abs(expected).max()
        residual = next(node for node in candidate.graph.graph if node.op_type == "Add")
        assert {each.shape[0] for each in residual.inputs} == {candidate.graph.graph.inputs[0].shape[0]}


@pytest.mark.parametrize(("risk", "ms"), [(1, 9), (0, 11)], ids=["risky", "slower"])
def test_the_layers_stay_in_float_where_that_is_better(risk, ms, data, clock, monkeypatch):
    clock(lambda file: ms if file.card.precision == "int8" else 10)
    monkeypatch.setattr(Trials, "risk", lambda *_: risk)
    bench, draft = settled(network(nn.Flatten(), nn.Linear(256, 160), nn.ReLU()), data, monkeypatch)
    assert [each.name for each in draft.earlier] == ["FP32", "INT8 after pooling"]
    assert finished(bench, draft, faithful=True).candidate.file.card.precision == "fp32"
