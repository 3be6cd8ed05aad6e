import numpy as np
import pytest

from fmx.graph import graphs
from fmx.graph.channels import map_channels
from fmx.optimizer.least_squares import best_ridge
from fmx.optimizer.techniques.pruning.pruner import Pruner, Subject
from fmx.optimizer.techniques.pruning.rotation import Rotation
from fmx.optimizer.techniques.pruning.selection import CostModel, Ranking, _Elimination
from fmx.optimizer.techniques.pruning.sensitivity import weigh_errors
from fmx.optimizer.techniques.pruning.strengths import close_calls
from fmx.optimizer.techniques.pruning.surgery import Spread
from fmx.optimizer.techniques.pruning.survey import spreads
from tests.helpers import graph, run
from tests.networks import BATCHES, HEAD, NETWORKS, SIGNATURE, STEM, UNSEEN, doubled, network


def subject(model, batches, milliseconds=None):
    return Subject(model, map_channels(model), batches, milliseconds or {node.name: 1.0 for node in model.graph}, 1)


@pytest.mark.parametrize("kind", NETWORKS)
def test_redundant_channels_go_with_next_to_no_loss(kind):
    model = NETWORKS[kind]()
    expected = run(model, UNSEEN)[0]
    pruned = Pruner(subject(model, BATCHES)).prune(100)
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
    pruned = Pruner(subject(model, batches[:3])).prune(9)
    np.testing.assert_allclose(run(pruned, batches[3])[0], run(model, batches[3])[0], atol=0.1)


@pytest.mark.parametrize(("pad", "stride"), [(2, 1), (2, 2), (0, 1)])
def test_a_kernel_loses_taps_only_on_smooth_pictures(pad, stride):
    body = f"a = Conv<pads=[{pad},{pad},{pad},{pad}], strides=[{stride},{stride}]>(x, w) z = Relu(a) {HEAD}"
    constants = {"w": doubled(32, 3, 5, 5), "shape": np.array([-1, 32]), "wy": (5, 32)}
    model = graph("(float[N,3,24,24] x) => (float[N,5] y)", body, **constants)
    rng, wave = np.random.default_rng(0), np.sin(np.outer([1, 2], np.arange(1, 25)) * np.pi / 25)
    smooth, rough = wave.T @ rng.normal(size=(33, 8, 3, 2, 2)) @ wave, rng.normal(size=(9, 8, 3, 24, 24))

    def prune(pictures):
        *batches, unseen = pictures.astype(np.float32)
        pruned = Pruner(subject(model, batches)).prune(1.5)
        expected = run(model, unseen)[0]
        assert np.abs(run(pruned, unseen)[0] - expected).max() < 0.03 * np.abs(expected).max()
        assert graphs.sizes(pruned.graph[0].outputs[0])[1:] == graphs.sizes(model.graph[0].outputs[0])[1:]
        return graphs.weights(pruned.graph[0])[0][0, 0].size

    assert prune(smooth) <= 9 and prune(rough) == 25


def test_a_ridge_finds_a_linear_map_and_knows_its_miss():
    rng = np.random.default_rng(0)
    rows, weight, noise = rng.normal(size=(500, 20)), rng.normal(size=(3, 20)), rng.normal(0, 0.1, (500, 3))
    fit = best_ridge(rows, rows @ weight.T + 2 + noise)
    np.testing.assert_allclose(np.c_[fit.weight, fit.bias], np.c_[weight, [2, 2, 2]], atol=0.02)
    assert fit.miss == pytest.approx(0.01, rel=0.3)
    assert np.abs(best_ridge(rows, noise).weight).max() < 0.005


@pytest.mark.parametrize("smooth_axes", [(), (0,), (1,), (0, 1)])
def test_a_pool_is_thinned_only_along_smooth_axes(smooth_axes):
    body = f"""a = Conv(x, w) r = Relu(a) most = MaxPool<kernel_shape=[3,3], strides=[2,2]>(r)
        b = Conv(most, v) z = Relu(b) {HEAD}"""
    rng = np.random.default_rng(0)
    constants = {"w": doubled(48, 32, 1, 1), "v": (32, 48, 1, 1), "shape": np.array([-1, 32]), "wy": (5, 32)}
    model = graph("(float[N,32,17,17] x) => (float[N,5] y)", body, **constants)
    rows, columns = (np.linspace([1, 0], [0, 1], 17) if axis in smooth_axes else np.eye(17) for axis in (0, 1))
    *batches, unseen = (rows @ rng.normal(size=(9, 8, 32, len(rows.T), len(columns.T))) @ columns.T).astype(np.float32)
    milliseconds = {model.graph[0].name: 1.0}
    pruned = Pruner(subject(model, batches, milliseconds)).prune(1.45 * 2 ** len(smooth_axes))
    assert graphs.sizes(pruned.graph[0].outputs[0])[1:] == tuple(9 if axis in smooth_axes else 17 for axis in (0, 1))
    expected = run(model, unseen)[0]
    assert np.abs(run(pruned, unseen)[0] - expected).max() < 0.03 * np.abs(expected).max()


def test_channels_that_only_feed_ignored_ones_go_first():
    """Each half of the network reads its own half alone, with like weights. Only one half reaches the logits."""
    rng = np.random.default_rng(0)
    halves = np.kron(np.eye(2), np.ones((16, 16))) * rng.normal(size=(32, 32)) * np.repeat([0.5, 0.25], 16)
    last = rng.normal(size=(5, 32)) * np.repeat([0, 1], 16)
    constants = {"w": halves[..., None, None].astype(np.float32), "wy": last.astype(np.float32)}
    body = f"{STEM} b = Conv(r, w) z = Relu(b) {HEAD}"
    model = graph(SIGNATURE, body, wa=(32, 3, 3, 3), shape=np.array([-1, 32]), **constants)
    pruned = Pruner(subject(model, BATCHES)).prune(100)
    expected = run(model, UNSEEN)[0]
    assert np.abs(run(pruned, UNSEEN)[0] - expected).max() < 0.05 * expected.std(axis=0).max()


def test_pruning_is_calibrated_mostly_on_close_calls():
    margins = np.random.default_rng(0).permutation(100)
    chosen = margins[close_calls(margins, 20)]
    assert len(set(chosen)) == 20 and set(range(16)) < set(chosen) and chosen.max() > 30
    assert sorted(close_calls(margins, 100)) == list(range(100))


def test_elimination_gives_the_losses_of_a_fresh_regression():
    rng, width, kept = np.random.default_rng(0), 150, 20
    mixing, matrix = rng.normal(size=(width, 2 * width)), rng.normal(size=(width, width))
    covariance = mixing @ mixing.T
    elimination = _Elimination(Spread(np.zeros(width), covariance), matrix)
    for channel in range(kept, width):
        elimination.remove(channel)
    precision = np.linalg.inv(covariance[:kept, :kept])
    absorbed = matrix @ covariance[:, :kept] @ precision
    assert elimination.losses[:kept] == pytest.approx(np.square(absorbed).sum(0) / np.diag(precision))


def stream(branch):
    """Its 32 channels meet no activation, and the classifier reads only five mixtures of them."""
    body = "b = Conv(a, wb) r = Relu(b) c = Conv<pads=[1,1,1,1]>(r, wc) z = Add(a, c)" if branch else "z = Add(a, a)"
    rng = np.random.default_rng(0)
    sizes = {"wa": (32, 3, 5, 5), "wy": (5, 32), "wb": (16, 32, 1, 1), "wc": (32, 16, 3, 3)}
    weights = {name: rng.normal(0, 0.1, size).astype(np.float32) for name, size in sizes.items()}
    return graph(SIGNATURE, f"a = Conv(x, wa) {body} {HEAD}", shape=np.array([-1, 32]), **weights)


def test_a_linear_stream_keeps_the_mixtures_of_channels_that_are_read():
    model = stream(branch=False)
    expected = run(model, UNSEEN)[0]
    pruned = Pruner(subject(model, BATCHES)._replace(is_multi_label=True)).prune(100)
    assert len(graphs.weights(pruned.graph[0])[0]) == 16
    assert np.abs(run(pruned, UNSEEN)[0] - expected).max() < 0.05 * np.abs(expected).max()


def test_mixing_a_stream_changes_no_output_even_with_a_branch_that_it_has_not_seen():
    model, whole = stream(branch=False), stream(branch=True)
    channels = map_channels(model)
    rotation = Rotation(model, whole, spreads(model, channels, BATCHES, 1), weigh_errors(model, channels, BATCHES, 1))
    for each in (model, whole):
        mixed = rotation.graph(each)
        assert not np.allclose(graphs.weights(mixed.graph[0])[0], graphs.weights(each.graph[0])[0], atol=0.01)
        np.testing.assert_allclose(run(mixed, UNSEEN)[0], run(each, UNSEEN)[0], atol=1e-4)


def test_a_few_idle_channels_do_not_take_the_rest_of_an_odd_block_with_them():
    model = graph(SIGNATURE, f"{STEM} z = Relu(r) {HEAD}", wa=(24, 3, 3, 3), shape=np.array([-1, 24]), wy=(5, 24))
    channels, losses = map_channels(model), np.r_[0, np.ones(23)]
    moments, matrices = {"f": Spread(np.zeros(24), np.eye(24))}, {"f": np.diag(losses)}
    ranking = Ranking(channels, moments, matrices, CostModel(model, channels, {"a.layer": 1.0}))
    assert ranking.loss_at(ranking.greatest_speedup) == 4
