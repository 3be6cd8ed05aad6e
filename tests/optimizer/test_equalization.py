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


def test_quiet_channels_survive_int8():
    gains = np.where(np.arange(32) < 2, 1, 1 / 200).astype(np.float32)
    weights = {"w": (WEIGHT.T * gains).T, "v": doubled(32, 32, 1, 1, seed=1) / gains[:, None, None]}
    model = network("b = Conv(r, w) s = Relu(b) z = Conv(s, v)", **weights)

    def error(graph):
        quantized = quantize(graph, observe(graph, BATCHES[:8], 1), "min-max")
        return np.std(run(quantized, UNSEEN)[0] - run(model, UNSEEN)[0])

    assert error(equalized(model, observe(model, BATCHES[:2], 1))) < error(model) / 2
