import numpy as np
import pytest
from msgspec.structs import replace

from fmx.graph import graphs
from fmx.graph.packing import pack
from fmx.graph.passes import fast_stem
from fmx.graph.passes.runner import Decline, run_pass
from fmx.graph.wide_stem import RUN_LENGTHS, stem_nodes, widened
from fmx.optimizer.techniques.precision.calibration import observe
from fmx.optimizer.techniques.precision.int8 import quantize
from fmx.runtime.engines.devices import open_session
from tests.helpers import graph, run


def quantized(colours, kernel, stride, pads, width=24, stem_in_float=False):
    body = f"""a = Conv<strides=[{stride},{stride}], pads={list(pads)}>(x, w, b) r = Relu(a) c = Conv(r, v)
               p = GlobalAveragePool(c) y = Flatten(p)"""
    weights = {"w": (16, colours, kernel, kernel), "b": (16,), "v": (4, 16, 3, 3)}
    model = graphs.tidy(graph(f"(float[N,{colours},16,{width}] x) => (float[N,4] y)", body, **weights))
    batch = np.random.default_rng(0).normal(1, size=(4, colours, 16, width)).astype("f4")
    run_pass(model, fast_stem.rewrite)
    kept = [node.name for node in model.graph if node.op_type == "Conv"][:stem_in_float]
    return quantize(model, observe(model, [batch], 1), "min-max", kept), batch


@pytest.mark.parametrize("length", RUN_LENGTHS)
@pytest.mark.parametrize(
    ("colours", "kernel", "stride", "pads"),
    [
        (3, 7, 2, [3] * 4),
        (1, 7, 2, [3] * 4),
        (3, 3, 2, [1] * 4),
        (3, 3, 2, [0, 0, 1, 1]),
        (1, 5, 2, [2] * 4),
        (3, 4, 4, [0] * 4),
    ],
)
def test_it_gives_the_same_bytes_from_no_more_rows_than_the_layer_had(colours, kernel, stride, pads, length):
    model, batch = quantized(colours, kernel, stride, pads)
    wide = widened(model, length)
    np.testing.assert_array_equal(run(wide, batch)[0], run(model, batch)[0])
    stem = wide.graph.node(stem_nodes(model)[3].name)
    assert graphs.attribute(stem, "kernel_shape")[0] == kernel


def test_it_runs_in_int8_with_one_regrouping_and_on_openvino_too(small):
    model, batch = quantized(3, 3, 2, [1] * 4)
    file = pack(widened(model, 4), replace(small[1].card, labels=tuple("abcd"), preprocessing=None), "m.onnx")
    kinds = [each.kind for each in open_session(file, "cpu").kernels(batch) if each.kind != "Reshape"]
    assert kinds[:4] == ["QuantizeLinear", "Transpose", "QLinearConv", "QLinearConv"]
    expected = run(model, batch)[0]
    np.testing.assert_allclose(open_session(file, "openvino").run(batch), expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("change", [{"width": 20}, {"pads": [0] * 4}, {"stem_in_float": True}])
def test_a_layer_that_does_not_fit_the_runs_is_left(change):
    model, _ = quantized(**{"colours": 3, "kernel": 3, "stride": 2, "pads": [1] * 4} | change)
    with pytest.raises(Decline):
        widened(model, 8)
