import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
from msgspec.structs import replace

from fmx.graph import graphs
from fmx.graph.packing import pack
from fmx.graph.passes import fast_stem
from fmx.graph.simplification import PLAIN_BRANCHES, run_passes
from fmx.optimizer.techniques.precision.calibration import Activation, observe
from fmx.optimizer.techniques.precision.fp16 import overflowing_layer, to_fp16
from fmx.optimizer.techniques.precision.int8 import by_sensitivity, quantize
from fmx.optimizer.techniques.precision.rounding import round_weights
from fmx.profiler.layers import profile_layers
from fmx.runtime.engines.devices import open_session
from tests.helpers import SMALL_RECIPE, graph, run, sample

BATCH = sample().select(slice(32)).tensor(SMALL_RECIPE)


@pytest.fixture(scope="module")
def calibrated(small):
    model = graphs.deserialize(small[1].path.read_bytes())
    run_passes(model, (*PLAIN_BRANCHES, fast_stem.rewrite))
    return model, observe(model, [BATCH], 1)


def relative_error(model, other):
    expected = run(model, BATCH)[0]
    return np.abs(run(other, BATCH)[0] - expected).max() / np.abs(expected).max()


def test_every_convolution_runs_in_int8_and_concat_only_moves_bytes(calibrated, small):
    quantized = quantize(*calibrated, "min-max")
    assert relative_error(calibrated[0], quantized) < 0.05
    file = pack(quantized, replace(small[1].card, precision="int8"), "int8.onnx")
    costs = profile_layers(open_session(file, "cpu"), BATCH[:1])
    assert [cost.kernel for cost in costs if "Conv" in cost.kernel] == ["QLinearConv"] * 9
    assert {cost.name: cost.mark for cost in costs}["8"] == "left INT8"
    concat = next(node for node in quantized.graph if node.op_type == "Concat")
    ends = [value.producer() for value in concat.inputs] + list(concat.outputs[0].consumers())
    assert len({(graphs.constant(end, 1).item(), graphs.constant(end, 2).item()) for end in ends}) == 1


def test_the_layer_that_loses_most_to_one_shared_step_is_ranked_first():
    """The first layer's one loud channel leaves no steps for the quiet ones, which alone are read."""
    rng, gains = np.random.default_rng(0), np.where(np.arange(16) == 0, 300, 1)
    loud, mixing = rng.normal(size=(16, 1, 3, 3)) * gains[:, None, None, None], rng.normal(size=(16, 16, 1, 1))
    weights = {"u": loud, "v": mixing * (gains == 1)[:, None, None], "w": mixing, "t": mixing}
    body = "a = Conv(x, u) b = Conv(a, v) c = Conv(b, w) y = Conv(c, t)"
    model = graph(
        "(float[N,1,28,28] x) => (float[N,16,26,26] y)", body, **{k: v.astype("f4") for k, v in weights.items()}
    )
    activations = observe(model, [BATCH], 1)
    ranked = by_sensitivity(model, activations, "min-max")
    worst_kept, best_kept = (quantize(model, activations, "min-max", half) for half in (ranked[:2], ranked[2:]))
    assert relative_error(model, worst_kept) < relative_error(model, best_kept) / 5


def test_the_first_layer_is_the_first_to_stay_in_float(calibrated):
    stem = next(node for node in calibrated[0].graph if node.op_type == "Conv")
    assert by_sensitivity(*calibrated, "min-max")[0] == stem.name


def test_each_range_method_clips_a_long_tail_further():
    activation = Activation()
    activation.add(np.random.default_rng(0).lognormal(size=(8, 16, 4000)).astype("f4"))
    methods = ("min-max", "light clipping", "least squares", "heavy clipping")
    assert (np.diff([activation.range(method)[1] for method in methods]) <= 0).all()
    assert activation.range("heavy clipping")[1] < 0.8 * activation.range("least squares")[1]


def test_sensitive_layers_can_stay_in_float(calibrated):
    worst = by_sensitivity(*calibrated, "min-max")[:2]
    quantized = quantize(*calibrated, "min-max", keep_float=worst)
    assert {node.name for node in quantized.graph if node.op_type == "Conv" and graphs.has_weights(node)} == set(worst)


@pytest.mark.parametrize("rank", range(9))
def test_a_layer_kept_in_float_runs_in_float(calibrated, small, rank):
    layer = by_sensitivity(*calibrated, "min-max")[rank]
    quantized = quantize(*calibrated, "min-max", keep_float=[layer])
    assert [node.name for node in quantized.graph if node.op_type == "Conv" and graphs.has_weights(node)] == [layer]
    assert relative_error(calibrated[0], quantized) < 0.05
    costs = profile_layers(
        open_session(pack(quantized, replace(small[1].card, precision="int8"), "int8.onnx"), "cpu"), BATCH[:1]
    )
    assert [cost.kernel for cost in costs].count("QLinearConv") == 8


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86")
def test_a_cpu_without_vnni_gives_the_answers_of_exact_arithmetic(calibrated):
    """Unoptimized, the Q/DQ graph computes in float, which cannot saturate."""
    ir.save(quantize(*calibrated, "min-max"), "int8.onnx")
    np.save("batch.npy", BATCH[:4])
    script = (
        "import numpy as np, onnxruntime as o\n"
        "def run(level):\n"
        "    s = o.SessionOptions(); s.graph_optimization_level = level; s.intra_op_num_threads = 1\n"
        "    return o.InferenceSession('int8.onnx', s).run(None, {'input': np.load('batch.npy')})[0]\n"
        "L = o.GraphOptimizationLevel; np.save('out.npy', [run(L.ORT_ENABLE_ALL), run(L.ORT_DISABLE_ALL)])"
    )
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script], check=True, capture_output=True)
    emulated, exact = np.load("out.npy")
    for other in (exact, run(ir.load("int8.onnx"), BATCH[:4])[0]):
        np.testing.assert_allclose(emulated, other, atol=0.01 * np.abs(exact).max())


def test_tensorrt_graph_rules(calibrated):
    quantized = quantize(*calibrated, "min-max", target="tensorrt")
    assert relative_error(calibrated[0], quantized) < 0.08
    for node in quantized.graph:
        assert node.domain == ""
        if node.op_type.endswith("Linear"):
            zero_point = graphs.constant(node, 2)
            assert zero_point.dtype == np.int8 and not zero_point.any() and (graphs.constant(node, 1) > 0).all()
        if node.op_type == "Conv":
            assert [value.producer().op_type for value in node.inputs[:2]] == ["DequantizeLinear"] * 2
            assert graphs.constant(node, 2).dtype == np.float32
            assert node.outputs[0].consumers()[0].op_type != "QuantizeLinear"


def test_fp16_keeps_float32_at_its_ends(calibrated):
    assert overflowing_layer(*calibrated) is None
    half = to_fp16(calibrated[0])
    assert half.graph.inputs[0].dtype == half.graph.outputs[0].dtype == ir.DataType.FLOAT
    assert {graphs.constant(node, 1).dtype for node in half.graph if node.op_type == "Conv"} == {np.dtype("float16")}
    assert relative_error(calibrated[0], half) < 0.01


def test_a_layer_that_would_overflow_fp16_is_found():
    gain = np.full((1, 1, 1, 1), 400, np.float32)
    model = graph("(float[N,1,28,28] x) => (float[N,1,28,28] y)", "a = Conv(x, w) y = Conv(a, v)", w=gain, v=gain)
    assert overflowing_layer(model, observe(model, [BATCH], 1)) == "y.layer"


def test_rounding_keeps_each_kernels_sum():
    weight = np.random.default_rng(0).normal(size=(6, 5, 5, 5)).astype(np.float32)
    step = np.abs(weight).max((1, 2, 3), keepdims=True) / 64
    levels = round_weights(weight, 64) / step
    np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
    assert np.abs(levels).max() < 64.001 and np.abs((levels - weight / step).sum((2, 3))).max() <= 0.501


def test_correlated_channels_make_up_for_rounding():
    rng = np.random.default_rng(0)
    weight, mixing = rng.normal(size=(40, 70, 1, 1)).astype(np.float32), rng.normal(size=(70, 10))
    plain, compensated = (round_weights(weight, 64, each) for each in (None, mixing @ mixing.T + 0.01 * np.eye(70)))
    levels = compensated / np.abs(compensated).max((1, 2, 3), keepdims=True) * 64
    np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
    assert np.std((compensated - weight).squeeze() @ mixing) < np.std((plain - weight).squeeze() @ mixing) / 2


def test_no_steps_are_spent_on_what_a_residual_relu_hides():
    gain = np.full((1, 1, 1, 1), -50, np.float32)
    body = "r = Conv(x, one) a = Conv(r, w) s = Add(a, r) y = Relu(s)"
    model = graph("(float[N,1,28,28] x) => (float[N,1,28,28] y)", body, w=gain, one=gain / gain)
    quantized = quantize(model, observe(model, [BATCH], 1), "min-max")
    term = next(node for node in quantized.graph if node.op_type == "Add").inputs[0].producer()
    assert graphs.constant(term, 1) == pytest.approx(1 / 255, rel=0.01)
