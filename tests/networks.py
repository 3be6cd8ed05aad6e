"""Small graphs, one for each way that channels can flow."""

import numpy as np

from tests.helpers import graph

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
