"""Dropping residual branches and gates."""

import pytest
import torch
from torch import nn

import fmx
from fmx.graph.branches import gates
from fmx.optimizer.search import TECHNIQUES
from fmx.optimizer.techniques import two_stages
from fmx.optimizer.techniques.blocks import drop_blocks, drop_steady_gates
from tests import shapes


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
