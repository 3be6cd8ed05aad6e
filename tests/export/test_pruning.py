import numpy as np
import pytest

from fmx.export import graphs
from fmx.export.pruning.channels import map_channels
from fmx.export.pruning.pruner import Pruner
from tests.helpers import graph, run

SIGNATURE = "(float[N,3,8,8] x) => (float[N,5] y)"
STEM = "a = Conv<pads=[1,1,1,1]>(x, wa) r = Relu(a)"
HEAD = "p = GlobalAveragePool(z) f = Reshape(p, shape) y = Gemm<transB=1>(f, wy)"
BATCHES = list(np.random.default_rng(0).normal(size=(40, 8, 3, 8, 8)).astype(np.float32))
UNSEEN = np.random.default_rng(1).normal(size=(16, 3, 8, 8)).astype(np.float32)


def doubled(*shape, seed=0):
    """Weights whose second half of outputs repeats the first, so that half can go with no loss."""
    half = np.random.default_rng(seed).normal(size=(shape[0] // 2, *shape[1:])) / np.prod(shape[1:]) ** 0.5
    return np.concatenate([half, 2 * half]).astype(np.float32)


def network(middle, width=32, **constants):
    ends = {"wa": doubled(32, 3, 3, 3), "shape": np.array([-1, width]), "wy": (5, width)}
    return graph(SIGNATURE, f"{STEM} {middle} {HEAD}", **ends, **constants)


NETWORKS = {
    "chain": lambda: network("b = Conv<strides=[2,2], dilations=[2,2]>(r, w) z = Relu(b)", w=doubled(32, 32, 3, 3)),
    "concat": lambda: network("b = Conv(r, w) c = Relu(b) z = Concat<axis=1>(c, r)", 64, w=doubled(32, 32, 1, 1)),
    "residual": lambda: network("b = Conv(r, w) c = Add(b, r) z = Relu(c)", w=doubled(32, 32, 1, 1)),
    "gated": lambda: network(
        "s = Shape(r) b = Conv(r, w) c = Relu(b) d = Conv(c, w) e = Expand(d, s) z = Mul(e, r)", w=doubled(32, 32, 1, 1)
    ),
    "depthwise": lambda: network("b = Conv<group=32>(r, w) z = Relu(b)", w=doubled(32, 1, 3, 3)),
    "flatten": lambda: graph(
        SIGNATURE, f"{STEM} f = Flatten(r) y = Gemm<transB=1>(f, w)", wa=doubled(32, 3, 3, 3), w=(5, 2048)
    ),
}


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
