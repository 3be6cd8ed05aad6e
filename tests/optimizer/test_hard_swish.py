"""Hard swishes in the place of swishes."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

import fmx
from fmx.graph.swishes import HardSwish, hardened, swishes
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.techniques.hard_swish import fitted, harden
from fmx.optimizer.trials import Trials
from fmx.runtime.model_file import ModelFile
from tests import shapes
from tests.helpers import graph, operators, run

X = torch.randn(16, 1, shapes.SIDE, shapes.SIDE, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Its swishes are read by a depthwise layer, a gate, a grouped layer and the classifier: the module and file."""
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8), nn.SiLU(), SqueezeExcitation(8, 4)),
        *(nn.Conv2d(8, 12, 1), nn.SiLU(), nn.Conv2d(12, 6, 3, groups=3), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)),
    ).eval()
    for layer in (each for each in module if isinstance(each, nn.Conv2d)):
        nn.init.kaiming_normal_(layer.weight)
    path = tmp_path_factory.mktemp("swishes") / "m.onnx"
    return module, fmx.export_model(module, path, preprocessing=shapes.RECIPE, labels=shapes.NAMES).path


def test_the_layers_around_a_hard_swish_take_in_its_numbers(network):
    model, rng = standardised(ModelFile.read(network[1]))[0], np.random.default_rng(0)
    found, fits = swishes(model), {}
    assert [each.takes_offset for each in found.values()] == [True, False, True, False]
    for (name, swish), width in zip(found.items(), (8, 8, 12, 6), strict=True):
        slope, shift, scale, offset = rng.uniform(0.5, 1.5, (4, width)).astype(np.float32)
        fits[name] = HardSwish(slope, shift, scale, offset * swish.takes_offset)

    expected, remaining = X, iter(fits.values())
    for layer in network[0]:
        if isinstance(layer, nn.SiLU):
            slope, shift, scale, offset = torch.tensor(np.array(next(remaining)))[..., None, None]
            expected = scale * nn.functional.hardswish(slope * (expected + shift)) + offset
        else:
            expected = layer(expected)
    result = hardened(model, fits)
    assert operators(result).count("HardSwish") == 4 and operators(result).count("Sigmoid") == 1
    np.testing.assert_allclose(run(result, X.numpy())[0], expected.detach(), rtol=1e-4, atol=1e-4)


def test_fitted_hard_swishes_are_far_nearer_than_plain_ones(network):
    model = standardised(ModelFile.read(network[1]))[0]
    fits = fitted(model, swishes(model), [X[:8].numpy()], 1)
    plain = {name: HardSwish(*np.outer([1, 0, 1, 0], np.ones_like(fit.scale))) for name, fit in fits.items()}
    expected, near, far = (run(hardened(model, each), X[8:].numpy())[0] for each in ({}, fits, plain))
    assert np.abs(near - expected).max() < np.abs(far - expected).max() / 3


@pytest.mark.parametrize("end", ["y = Identity(m)", "a = Add(m, x) y = Conv(a, w)", "a = Mul(m, m) y = Conv(a, w)"])
def test_a_swish_stays_where_no_layer_could_take_in_its_scale(end):
    start, weight = "c = Conv(x, w) s = Sigmoid(c) m = Mul(c, s)", np.ones((3, 3, 1, 1), np.float32)
    ports = "(float[N,3,8,8] x) => (float[N,3,8,8] y)"
    assert swishes(graph(ports, f"{start} y = Conv(m, w)", w=weight))
    assert not swishes(graph(ports, f"{start} {end}", w=weight))


@pytest.mark.parametrize(
    ("risk_each", "hard_ms", "kept"), [(0, 9, 4), (0.04, 9, 2), (1, 9, 0), (0, 9.8, 4), (0, 10, 0), (0, 11, 0)]
)
def test_swishes_are_replaced_while_that_is_faithful_and_faster(
    network, data, clock, monkeypatch, risk_each, hard_ms, kept
):
    def note(bench, draft):
        settled.append(operators(draft.graph).count("HardSwish"))
        yield from ()
        return draft

    settled = []
    monkeypatch.setitem(TECHNIQUES, "cpu", [harden, note])
    monkeypatch.setattr("fmx.optimizer.techniques.hard_swish._SHARES", np.linspace(0.1, 1, 10))
    monkeypatch.setattr(
        Trials, "risk", lambda _, each: risk_each * operators(each.graph).count("HardSwish") if each.graph else 0
    )
    clock(lambda file: hard_ms if "hard swish" in " ".join(file.card.steps) else 10)
    fmx.optimize(network[1], data, "o.onnx")
    assert settled == [kept]
