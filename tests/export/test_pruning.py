import numpy as np
import pytest

from fmx.export import graphs
from fmx.export.pruning.channels import map_channels
from fmx.export.pruning.pruner import Pruner
from tests.export.networks import BATCHES, NETWORKS, STEM, UNSEEN, doubled, network
from tests.helpers import graph, run


@pytest.mark.parametrize("kind", NETWORKS)
def test_redundant_channels_go_with_next_to_no_loss(kind):
    model = NETWORKS[kind]()
    expected = run(model, UNSEEN)[0]
    pruned = Pruner(model, map_channels(model), BATCHES, {node.name: 1.0 for node in model.graph}, 1).prune(100)
    assert {len(graphs.weights(n)[0]) for n in pruned.graph if n.op_type == "Conv"} == (
        {16, 32} if kind == "gated" else {16}
    )
    assert np.abs(run(pruned, UNSEEN)[0] - expected).max() < 0.03 * np.abs(expected).max()
    np.testing.assert_array_equal(run(model, UNSEEN)[0], expected)


@pytest.mark.parametrize(
    ("middle", "constants"),
    [
        ("z = Softmax<axis=1>(r)", {}),
        ("z = LRN<size=3>(r)", {}),
        ("z = Mul(r, w)", {"w": (32, 1, 1)}),
        ("z = Conv<group=2>(r, w)", {"w": (32, 16, 1, 1)}),
        ("s, t = Split<axis=1, num_outputs=2>(r) z = Concat<axis=1>(t, s)", {}),
    ],
)
def test_channels_that_an_operator_mixes_are_left_alone(middle, constants):
    assert map_channels(network(middle, **constants)).prunable == ()


def test_a_huge_flattened_layer_is_cut_without_a_refit():
    body = f"{STEM} f = Flatten(r) y = Gemm<transB=1>(f, w)"
    model = graph("(float[N,3,56,56] x) => (float[N,5] y)", body, wa=doubled(32, 3, 3, 3), w=(5, 32 * 56 * 56))
    batches = list(np.random.default_rng(0).normal(size=(4, 8, 3, 56, 56)).astype(np.float32))
    pruned = Pruner(model, map_channels(model), batches[:3], {node.name: 1.0 for node in model.graph}, 1).prune(9)
    np.testing.assert_allclose(run(pruned, batches[3])[0], run(model, batches[3])[0], atol=0.1)
