"""What the tests of a search share."""

from dataclasses import replace

import numpy as np

import fmx
from fmx.graph import graphs
from fmx.optimizer.workbench import Workbench


def loss(original, path):
    return 100 * (fmx.evaluate("data", original).top1 - fmx.evaluate("data", path).top1)


def biased(name, shift, departure="fitted"):
    def technique(bench, draft):
        graph = draft.graph.clone()
        weight, bias = graphs.weights(graph.graph[-1])
        graphs.set_weights(graph.graph[-1], weight, bias + np.array([shift, 0, 0, 0]))
        yield bench.candidate(name, graph, "fp32", [name], departure)
        return draft

    return technique


def make_unlucky(monkeypatch, name):
    """The confirmation refuses each candidate with that in its name."""
    real = Workbench.confirmation

    def confirmation(bench, candidate):
        return replace(real(bench, candidate), **({"expected": 50, "drop": 50} if name in candidate.name else {}))

    monkeypatch.setattr(Workbench, "confirmation", confirmation)
