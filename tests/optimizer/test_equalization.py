import numpy as np
import pytest

from fmx.optimizer.techniques.precision.calibration import observe
from fmx.optimizer.techniques.precision.equalization import equalized
from fmx.optimizer.techniques.precision.int8 import quantize
from tests.helpers import run
from tests.networks import BATCHES, NETWORKS, UNSEEN, doubled, network

WEIGHT = doubled(32, 32, 1, 1)
OTHERS = {
    "sigmoid": lambda: network("s = Sigmoid(r) z = Conv(s, w)", w=WEIGHT),
    "offset": lambda: network("s = Add(r, one) z = Conv(s, w)", w=WEIGHT, one=np.float32(1)),
    "product": lambda: network("b = Conv(r, w) z = Mul(b, r)", w=WEIGHT),
    "depthwise bias": lambda: network("b = Conv<group=32>(r, w, c) z = Relu(b)", w=doubled(32, 1, 3, 3), c=(32,)),
    "grouped": lambda: network("z = Conv<group=2>(r, w)", w=(32, 16, 1, 1)),
    "shared weights": lambda: network("b = Conv(r, w, c) s = Relu(b) z = Conv(s, w, c)", w=WEIGHT, c=(32,)),
}


@pytest.mark.parametrize("kind", NETWORKS | OTHERS)
def test_the_outputs_stay(kind):
    model = (NETWORKS | OTHERS)[kind]()
    expected = run(model, UNSEEN)[0]
    actual = run(equalized(model, observe(model, BATCHES[:2], 1)), UNSEEN)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


GAINS = np.where(np.arange(32) < 2, 1, 1 / 200).astype(np.float32)[:, None, None, None]
QUIET = {
    "before a dense layer": lambda: network(
        "b = Conv(r, w) s = Relu(b) z = Conv(s, v)",
        w=WEIGHT * GAINS,
        v=doubled(32, 32, 1, 1, seed=1) / GAINS[:, 0],
    ),
    "before a depthwise layer that makes up for it": lambda: network(
        "b = Conv(r, w) s = Relu(b) d = Conv<group=32>(s, e) t = Relu(d) z = Conv(t, v)",
        w=WEIGHT * GAINS,
        e=1 / GAINS,
        v=doubled(32, 32, 1, 1, seed=1),
    ),
    "joined to loud ones, and read alone too": lambda: network(
        "q = Conv(r, w) n = Conv<group=32>(q, e) b = Conv(n, u) j = Concat<axis=1>(q, b)"
        " d = Conv<group=64>(j, undo) t = Relu(d) z = Conv(t, v)",
        w=WEIGHT / 200,
        e=np.full((32, 1, 1, 1), 200, np.float32),
        u=doubled(32, 32, 1, 1, seed=1),
        undo=np.repeat(np.float32([200, 1]), 32).reshape(64, 1, 1, 1),
        v=doubled(32, 64, 1, 1, seed=2),
    ),
}


@pytest.mark.parametrize("kind", QUIET)
def test_quiet_channels_survive_int8(kind):
    model = QUIET[kind]()

    def error(graph):
        quantized = quantize(graph, observe(graph, BATCHES[:8], 1), "min-max")
        return np.std(run(quantized, UNSEEN)[0] - run(model, UNSEEN)[0])

    assert error(equalized(model, observe(model, BATCHES[:2], 1))) < error(model) / 8
