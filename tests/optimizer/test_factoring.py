import numpy as np
import pytest

from fmx.graph import graphs
from fmx.graph.channels import map_channels
from fmx.graph.layer_table import flops, total_flops
from fmx.optimizer.techniques.pruning.factoring import factor
from fmx.optimizer.techniques.pruning.pruner import Pruner, Subject
from tests.helpers import graph, run
from tests.networks import BATCHES, HEAD, SIGNATURE, STEM, UNSEEN

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(2, 64, 9, 11)).astype(np.float32)


def low_rank(span, width=64):
    first, second = RNG.normal(size=(16, width, 3, 3 // span)), RNG.normal(size=(width, 16, span))
    return np.einsum("rcyx,ors->ocyxs", first, second).reshape(width, width, 3, 3).astype(np.float32) / 100


def layer(weight, attributes="pads=[1,1,1,1]"):
    return graph("(float[N,64,9,11] x) => (float[N,64,H,W] y)", f"y = Conv<{attributes}>(x, w, b)", w=weight, b=(64,))


def factored(model, worth, variances=1.0, effects=1.0, mean=0.0):
    model, ones = model.clone(), np.ones((64, 9), np.float32)
    covariance, scales = np.diag((variances * ones).ravel()), np.diag(effects * ones[:, 0])
    factor(model.graph[0], (mean * ones).ravel(), covariance.astype(np.float32), scales, worth)
    return graphs.tidy(model)


@pytest.mark.parametrize("span", [1, 3])
@pytest.mark.parametrize("attributes", ["pads=[1,1,1,1]", "pads=[0,1,2,0], strides=[2,3]", "dilations=[1,2]"])
def test_a_kernel_of_low_rank_is_factored_exactly(span, attributes):
    model = layer(low_rank(span), attributes)
    thin = factored(model, worth=0.1)
    shapes = [graphs.weights(node)[0].shape for node in thin.graph]
    assert shapes == [(16, 64, 3, 3 // span), (64, 16, 1, span)]
    np.testing.assert_allclose(run(thin, INPUTS)[0], run(model, INPUTS)[0], atol=1e-3)


@pytest.mark.parametrize("alive", [0, 3])
def test_a_kernel_that_is_mostly_zeros_is_factored_exactly(alive):
    model = layer(low_rank(3) * (np.arange(64) < alive).reshape(-1, 1, 1, 1))
    thin = factored(model, worth=0.1)
    assert len(thin.graph) == 2
    np.testing.assert_allclose(run(thin, INPUTS)[0], run(model, INPUTS)[0], atol=1e-3)


def test_a_kernel_of_full_rank_is_factored_only_as_far_as_its_time_is_worth():
    model = layer(RNG.normal(size=(64, 64, 3, 3)).astype(np.float32))
    sizes = [sum(graphs.weights(node)[0].size for node in factored(model, worth).graph) for worth in (1, 4e4, 1e9)]
    assert sizes[0] == 64 * 64 * 9 > sizes[1] > sizes[2]


def test_the_rank_goes_to_the_outputs_that_matter():
    model = layer(RNG.normal(size=(64, 64, 3, 3)).astype(np.float32))
    thin = factored(model, worth=10, effects=np.repeat([1, 1e-3], [16, 48]))
    assert len(graphs.weights(thin.graph[0])[0]) == 16
    np.testing.assert_allclose(run(thin, INPUTS)[0][:, :16], run(model, INPUTS)[0][:, :16], atol=0.01)


def test_inputs_that_never_vary_go_into_the_bias():
    model = layer(RNG.normal(size=(64, 64, 3, 3)).astype(np.float32), "strides=[1,1]")
    varies = np.arange(64)[:, None] < 5
    thin = factored(model, worth=10, variances=np.where(varies, 1, 1e-6), mean=np.where(varies, 0, 2))
    inputs = np.where(varies[..., None], INPUTS, 2)
    assert len(graphs.weights(thin.graph[0])[0]) == 16
    np.testing.assert_allclose(run(thin, inputs)[0], run(model, inputs)[0], atol=0.05)


def test_pruning_factors_a_layer_whose_channels_are_all_needed():
    body = f"{STEM} b = Conv<pads=[1,1,1,1]>(r, w) z = Relu(b) {HEAD}"
    model = graph(SIGNATURE, body, wa=(64, 3, 3, 3), w=low_rank(3), shape=np.array([-1, 64]), wy=(5, 64))
    costs = {node.name: flops(node) for node in model.graph}
    pruned = Pruner(Subject(model, map_channels(model), BATCHES, costs, 1)).prune(1.0)
    expected = run(model, UNSEEN)[0]
    assert total_flops(pruned) < total_flops(model) / 4
    assert np.abs(run(pruned, UNSEEN)[0] - expected).max() < 0.05 * expected.std(axis=0).max()
