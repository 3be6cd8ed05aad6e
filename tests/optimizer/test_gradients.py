import numpy as np
import pytest
import torch

from fmx.graph import graphs
from fmx.optimizer.techniques.pruning.gradients import Gradients
from tests.helpers import graph, run
from tests.networks import HEAD, SIGNATURE, STEM, UNSEEN, network

POSITIVE = np.linspace(0.5, 2, 32, dtype=np.float32)
MIDDLES = [
    *((f"z = {op}(r)", {}) for op in ("Identity", "Sigmoid", "Tanh", "Erf", "GlobalMaxPool", "Softmax<axis=1>")),
    *((f"z = {op}(a)", {}) for op in ("HardSwish", "HardSigmoid<alpha=0.3>", "LeakyRelu<alpha=0.2>", "Elu<alpha=0.5>")),
    *((f"s = Sigmoid(a) z = {op}(r, s)", {}) for op in ("Add", "Sub", "Mul", "Div")),
    ("z = Clip(a, , top)", {"top": np.float32(0.5)}),
    ("z = MatMul(r, w)", {"w": (8, 8)}),
    ("z = Concat<axis=2>(r, a)", {}),
    ("z = BatchNormalization<epsilon=0.5>(r, k, m, m, k)", {"k": POSITIVE, "m": -POSITIVE}),
    ("z = Conv<strides=[2,1], pads=[0,1,2,0], dilations=[1,2]>(r, w, b)", {"w": (32, 32, 3, 3), "b": POSITIVE}),
    ("z = Conv<group=4, strides=[3,3]>(r, w)", {"w": (32, 8, 3, 3)}),
    ("z = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)", {}),
    ("z = MaxPool<kernel_shape=[2,3], dilations=[2,1], pads=[1,0,0,1]>(a)", {}),
    ("z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)", {}),
    ("z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2], count_include_pad=1>(r)", {}),
]


def lead(model, batch):
    return np.ptp(np.sort(run(model, batch)[0])[:, -2:], axis=1)


@pytest.mark.parametrize(("middle", "constants"), MIDDLES)
def test_gradients_predict_what_onnx_runtime_does_with_a_small_change(middle, constants):
    model = network(middle, **constants)
    change = 1e-3 * np.random.default_rng(0).normal(size=UNSEEN.shape).astype(np.float32)
    predicted = (Gradients(model, ["x"], 1)(UNSEEN)["x"] * change).sum(axis=(1, 2, 3))
    measured = (lead(model, UNSEEN + change) - lead(model, UNSEEN - change)) / 2
    assert np.median(np.abs(predicted - measured)) < 0.01 * np.abs(measured).mean()


def test_an_output_that_no_dense_layer_reads_gets_its_whole_gradient():
    model = network("b = Conv(r, w) c = Add(b, r) z = Add(c, b)", w=np.eye(32, dtype=np.float32)[..., None, None])
    found = Gradients(model, ["a", "b", "f"], 1)(UNSEEN)
    np.testing.assert_allclose(found["b"].sum(axis=(2, 3)), 2 * found["f"], atol=1e-5)
    assert found["a"].any()


def test_only_the_paths_through_dense_readers_count():
    model = network("b = Conv(r, w) z = Add(b, r)", w=np.zeros((32, 32, 1, 1), np.float32))
    found = Gradients(model, ["x", "r"], 1)(UNSEEN)
    assert found["x"].any() and not found["r"].any()


def test_an_unknown_operator_passes_on_an_error_of_the_same_size():
    def strength(middle):
        return np.linalg.norm(Gradients(network(middle, k=np.float32(100)), ["x"], 1)(UNSEEN)["x"])

    assert 0.5 < strength("s = Mul(r, k) z = Abs(s)") / strength("z = Mul(r, k)") < 2


def test_a_graph_that_gradients_cannot_cross_gives_zeros():
    body = f"{STEM} s = SequenceConstruct(r) z = ConcatFromSequence<axis=1>(s) {HEAD}"
    model = graph(SIGNATURE, body, wa=(32, 3, 3, 3), shape=np.array([-1, 32]), wy=(5, 32))
    assert not Gradients(model, ["x"], 1)(UNSEEN)["x"].any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_autograd_mode_does_not_matter(mode):
    model = network("z = Identity(r)")
    weights = graphs.weights(model.graph[0])[0].copy()
    with mode():
        found = Gradients(model, ["x"], 1)(UNSEEN)["x"]
    np.testing.assert_array_equal(found, Gradients(model, ["x"], 1)(UNSEEN)["x"])
    np.testing.assert_array_equal(weights, graphs.weights(model.graph[0])[0])
