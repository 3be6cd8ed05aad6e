import numpy as np
import onnx
import onnx_ir as ir
import pytest

from fmx.graph import graphs
from fmx.graph.passes import (
    activation_after_concat,
    activation_after_pool,
    fast_stem,
    flatten_concats,
    global_pooling,
    merge_siblings,
    norm_as_convolution,
    pool_as_convolution,
    stride_before_pool,
    vanishing_weights,
)
from fmx.graph.passes.runner import run_pass
from fmx.graph.simplification import MERGE_BRANCHES, PASSES, PLAIN_BRANCHES
from tests.helpers import graph, operators, run

IMAGE = "(float[N,4,6,6] x) => (float[N,C,H,W] y)"
POOL = "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"


def apply(model, *rewrites, shape=(4, 6, 6)):
    """Run each rewrite, and check that the graph stays valid and gives the same outputs."""
    batch = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)
    before, reports = run(model, batch), []
    for rewrite in rewrites:
        reports.append(run_pass(model, rewrite))
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
        for expected, actual in zip(before, run(model, batch), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-5)
    return reports[-1]


def random_inception(seed):
    """Two blocks whose branches vary in order, bias, activation, sharing and nesting, with stray outputs."""
    rng, lines, constants, outputs, source, channels = np.random.default_rng(seed), [], {}, [], "x", 4
    for block in "ab":
        ends = []
        for branch in range(rng.integers(2, 5)):
            name, width, kernel = f"{block}{branch}", 3, rng.choice([1, 1, 1, 3])
            weight = f"shared{block}{kernel}" if rng.random() < 0.3 else f"w{name}"
            constants |= {weight: (width, channels, kernel, kernel), f"b{name}": (width,)}
            bias = f", b{name}" if rng.random() < 0.7 else ""
            lines.append(f"c{name} = Conv<pads=[{','.join([str(kernel // 2)] * 4)}]>({source}, {weight}{bias})")
            activation = rng.choice(["Relu"] * 8 + ["Sigmoid", "Neg"])
            lines.append(f"r{name} = {activation}(c{name})")
            outputs += [rng.choice([f"c{name}", f"r{name}"])] * (rng.random() < 0.1)
            ends.append(f"r{name}")
        channels, ends = 3 * len(ends), list(rng.permutation(ends))
        if len(ends) > 2 and rng.random() < 0.5:
            lines.append(f"n{block} = Concat<axis=1>({ends.pop()}, {ends.pop()})")
            ends.append(f"n{block}")
        lines.append(f"j{block} = Concat<axis={rng.choice([1, -3])}>({', '.join(ends)}) p{block} = {POOL}(j{block})")
        source = f"p{block}"
    lines.append(f"y = ReduceMean({source}, axes)")
    results = ", ".join(f"float[N,?,?,?] {name}" for name in ["y", *outputs])
    return graph(f"(float[N,4,6,6] x) => ({results})", " ".join(lines), seed, axes=np.array([-1, -2]), **constants)


@pytest.mark.parametrize("seed", range(25))
def test_every_pass_keeps_the_outputs_of_random_graphs(seed):
    model = random_inception(seed)
    apply(model, *PASSES["cuda"], *PLAIN_BRANCHES, *PASSES["cpu"])
    assert "ReduceMean" not in operators(model)


def test_the_check_catches_a_wrong_pass():
    def wrong(node):
        if node.op_type != "Relu":
            return False
        node.op_type = "Abs"
        return True

    with pytest.raises(AssertionError):
        apply(random_inception(0), wrong)


def test_a_batch_norm_becomes_a_depthwise_convolution():
    body = "a = Relu(x) y = BatchNormalization<epsilon=0.1>(a, scale, bias, mean, variance)"
    model = graph(IMAGE, body, scale=(4,), bias=(4,), mean=(4,), variance=np.float32([0, 0.1, 1, 9]))
    assert apply(model, norm_as_convolution.rewrite).applied == 1
    assert operators(model) == ["Relu", "Conv"]


def test_vanishing_weights_become_zeros_and_small_ones_stay():
    weight = np.float32([1e-40, -1e-20, 1e-9, 1]).reshape(1, 4, 1, 1)
    model = graph(IMAGE, "y = Conv(x, w, b)", w=weight, b=np.float32([1e-39]))
    assert apply(model, vanishing_weights.rewrite).applied == 1
    weight, bias = graphs.weights(model.graph[0])
    np.testing.assert_array_equal([*weight.ravel(), *bias], np.float32([0, 0, 1e-9, 1, 0]))
    assert len(model.graph.initializers) == 2


def test_siblings_merge_out_of_order_and_separate_again():
    body = "a = Conv(x, wa, ba) b = Conv(x, wb) ra = Relu(a) rb = Relu(b) y = Concat<axis=1>(rb, ra)"
    model = graph(IMAGE, body, wa=(2, 4, 1, 1), ba=(2,), wb=(5, 4, 1, 1))
    apply(model, *MERGE_BRANCHES)
    assert operators(model) == ["Conv", "Relu", "Split", "Concat"]
    apply(model, *PLAIN_BRANCHES)
    assert sorted(operators(model)) == ["Concat", "Conv", "Conv", "Relu", "Relu"]


@pytest.mark.parametrize(
    ("rewrite", "body", "after"),
    [
        (activation_after_concat, "n = Neg(x) a = Relu(x) b = Relu(n) y = Concat<axis=1>(a, b)", "Neg Concat Relu"),
        (activation_after_pool, f"a = Relu(x) y = {POOL}(a)", "MaxPool Relu"),
        (flatten_concats, "a = Concat<axis=1>(x, x) y = Concat<axis=-3>(x, a)", "Concat"),
        (global_pooling, "y = AveragePool<kernel_shape=[6,6]>(x)", "GlobalAveragePool"),
        (pool_as_convolution, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", "Conv"),
        (pool_as_convolution, "y = AveragePool<kernel_shape=[2,3], strides=[2,1]>(x)", "Conv"),
    ],
)
def test_a_pass_fires(rewrite, body, after):
    model = graph(IMAGE, body)
    assert apply(model, rewrite.rewrite).applied == 1
    assert operators(model) == after.split()


@pytest.mark.parametrize(
    ("rewrite", "body", "reason"),
    [
        (merge_siblings, "a = Conv(x, w) b = Conv<strides=[6,6]>(x, w) y = Add(a, b)", "stride"),
        (activation_after_concat, "a = Relu(x) b = Relu(x) y = Concat<axis=1>(a, b, x)", "no activation"),
        (activation_after_concat, "a = Relu(x) b = Tanh(x) y = Concat<axis=1>(a, b)", "different"),
        (flatten_concats, "a = Concat<axis=2>(x, x) y = Concat<axis=1>(a, a)", "another axis"),
        (pool_as_convolution, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "fewer taps"),
        (pool_as_convolution, "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", "fewer taps"),
    ],
)
def test_a_pass_declines_with_a_reason(rewrite, body, reason):
    model = graph(IMAGE, body, w=(2, 4, 1, 1))
    before = operators(model)
    report = apply(model, rewrite.rewrite)
    assert report.applied == 0 and operators(model) == before
    assert reason in next(iter(report.declined))


def test_a_large_flat_picture_is_averaged_without_drift():
    body = "c = Conv(x, w) y = ReduceMean(c, axes)"
    weight = np.eye(16, dtype=np.float32)[:, :, None, None]
    model = graph("(float[N,16,200,160] x) => (float[N,C,H,W] y)", body, w=weight, axes=np.array([2, 3]))
    run_pass(model, global_pooling.rewrite)
    levels = np.linspace(0.1, 3, 16, dtype=np.float32).reshape(1, 16, 1, 1)
    np.testing.assert_allclose(run(model, np.tile(levels, (1, 1, 200, 160)))[0], levels, rtol=1e-5)


def test_a_mean_over_other_axes_stays():
    model = graph(IMAGE, "y = ReduceMean(x, axes)", axes=np.array([1, 2]))
    assert apply(model, global_pooling.rewrite).applied == 0


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "pad"), [(1, 7, 2, 3), (3, 3, 2, 1), (3, 3, 2, 0), (1, 5, 2, 2), (3, 4, 4, 0)]
)
def test_the_stem_gets_channels_in_fours(channels, kernel, stride, pad):
    body = f"y = Conv<strides=[{stride},{stride}], pads=[{pad},{pad},{pad},{pad}]>(x, w)"
    model = graph(f"(float[N,{channels},16,20] x) => (float[N,C,H,W] y)", body, w=(8, channels, kernel, kernel))
    apply(model, fast_stem.rewrite, shape=(channels, 16, 20))
    assert model.graph[-1].inputs[1].shape[1] == 4 * channels


@pytest.mark.parametrize("seed", range(60))
def test_a_pools_stride_moves_into_any_layers_before_it(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(12, 16, 2)
    stem, before, after, ceil, inner_ceil = rng.integers(0, 2, 5)
    (rows, row_gap), (columns, column_gap) = rng.permutation([(2, 2), rng.choice([(2, 2), (3, 1)])])
    stride = rng.integers(1, 3)
    inception = """
        one = Conv(r, w1) three = Conv<pads=[1,1,1,1]>(r, w3) wide = Conv<pads=[0,2,2,2], dilations=[1,2]>(r, w3)
        most = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], ceil_mode={inner_ceil}>(r) pooled = Conv(most, w1)
        positive = Relu(three) other = Neg(wide) wide2 = Conv<pads=[0,2,2,2], dilations=[1,2]>(r, w3)
        z = Concat<axis=1>(one, positive, other, pooled, wide2)"""
    middle = inception.format(inner_ceil=inner_ceil) if seed % 2 else "z = Clip(r)"
    side = rng.choice([1, 3])
    body = f"""a = Conv<pads=[{stem},{stem},{stem},{stem}], strides=[{stride},{stride}]>(x, w) r = Relu(a) {middle}
        y = MaxPool<kernel_shape=[{rows},{columns}], dilations=[{row_gap},{column_gap}], strides=[2,2],
            pads=[{before},{before},{after},{after}], ceil_mode={ceil}>(z)"""
    constants = {"w": (4, 4, side, side), "w1": (2, 4, 1, 1), "w3": (2, 4, 3, 3)}
    model = graph(f"(float[N,4,{height},{width}] x) => (float[N,C,H,W] y)", body, seed, **constants)

    def positions():
        last = next(node for node in model.graph if node.outputs[0].name == ("pooled" if seed % 2 else "a"))
        return np.prod(graphs.sizes(last.outputs[0])[1:])

    positions_before = positions()
    assert apply(model, stride_before_pool.rewrite, shape=(4, height, width)).applied == 1
    assert 0 < positions() <= 0.6 * positions_before
