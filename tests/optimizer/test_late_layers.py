"""INT8 for the wide layers of small maps, in a float network."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

import fmx
from fmx.graph.layer_table import total_flops
from fmx.graph.small_maps import with_linear_layers
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.techniques import late_layers
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.trials import Trials
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from tests import shapes
from tests.helpers import operators, run


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(128, 320, 1), activation, SqueezeExcitation(320, 128), nn.Conv2d(320, 128, 1)
        )

    def forward(self, x):
        return x + self.branch(x)


def network(activation):
    """Its wide layers are two on a small map, two in a gate, and one in its head."""
    torch.manual_seed(0)
    body = nn.Conv2d(1, 128, 3, (8, 12)), nn.ReLU(), Block(activation), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    module = nn.Sequential(*body, nn.Linear(128, 320), nn.ReLU(), nn.Linear(320, len(shapes.NAMES))).eval()
    return fmx.export_model(module, "m.onnx", preprocessing=shapes.RECIPE, labels=shapes.NAMES).path


@pytest.mark.parametrize(
    ("activation", "positions", "left"), [(nn.SiLU(), 1, 3), (nn.SiLU(), 64, 1), (nn.ReLU(), 64, 2)]
)
def test_linear_layers_give_what_the_convolutions_did(activation, positions, left):
    model = standardised(ModelFile.read(network(activation)))[0]
    linear = with_linear_layers(model, positions)
    assert operators(linear).count("Conv") == left and total_flops(linear) == total_flops(model)
    batch = np.random.default_rng(0).normal(size=(3, 1, shapes.SIDE, shapes.SIDE)).astype(np.float32)
    np.testing.assert_allclose(run(linear, batch)[0], run(model, batch)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("risk", "pooled_ms", "small_maps_ms", "name", "layers"),
    [
        (0, 9, 8, "INT8 on small maps", 5),
        (0, 9, 9, "INT8 after pooling", 3),
        (0, 10, 11, "FP32", 0),
        (9, 9, 8, "FP32", 0),
    ],
)
def test_they_run_in_int8_as_far_as_that_is_faithful_and_faster(
    risk, pooled_ms, small_maps_ms, name, layers, data, clock, monkeypatch
):
    def note(bench, draft):
        seen.extend([bench, draft])
        yield from ()
        return draft

    seen, times = [], {"int8 after pooling": pooled_ms, "int8 on small maps": small_maps_ms}
    monkeypatch.setitem(TECHNIQUES, "cpu", [late_layers.int8, note])
    monkeypatch.setattr(Trials, "risk", lambda *_: risk)
    clock(lambda file: next((times[step] for step in file.card.steps if step in times), 10))
    fmx.optimize(network(nn.SiLU()), data, "o.onnx", max_drop=5)

    bench, draft = seen
    batch = bench.tensors(bench.trials.splits.choice)[0]
    expected = open_session(bench.trials.original.file, "cpu").run(batch)
    for candidate in (draft.candidate, finished(bench, draft, faithful=True).candidate):
        session = open_session(candidate.file, "cpu")
        kinds = [kernel.kind for kernel in session.kernels(batch)]
        assert candidate.name == name and kinds.count("QGemm") == layers and "QLinearConv" not in kinds
        assert candidate.file.card.precision == ("int8" if layers else "fp32")
        np.testing.assert_allclose(session.run(batch), expected, atol=0.02 * np.abs(expected).max())
