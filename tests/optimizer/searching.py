"""What the tests of a search share."""

import numpy as np

import fmx
from fmx.graph import graphs


def loss(original, path):
    return 100 * (fmx.evaluate("data", original).top1 - fmx.evaluate("data", path).top1)


def biased(name, shift):
    def technique(bench, draft):
        graph = draft.graph.clone()
        weight, bias = graphs.weights(graph.graph[-1])
        graphs.set_weights(graph.graph[-1], weight, bias + np.array([shift, 0, 0, 0]))
        yield bench.candidate(name, graph, "fp32", [name], "fitted")
        return draft

    return technique
