"""Smaller sizes, two stages and training, each against PyTorch or plain NumPy."""

import copy
from functools import cache

import numpy as np
import pytest
import timm
import torch
from torch import nn

import fmx
from fmx.core.card import Card, Preprocessing, SecondStage
from fmx.graph import graphs
from fmx.graph.branches import gates, residual_branches, without
from fmx.graph.exits import ended_at, feature_width, possible_exits, shared_values
from fmx.graph.features import feature_map_shape, with_feature_map
from fmx.graph.layer_table import total_flops
from fmx.graph.packing import pack
from fmx.graph.passes import pointwise_as_linear, resize_as_products
from fmx.graph.passes.runner import Decline, run_pass
from fmx.graph.shrinking import shrunk
from fmx.graph.staging import staged
from fmx.graph.trainable import TrainableGraph
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.techniques.precision.calibration import observe
from fmx.optimizer.techniques.precision.int8 import quantize
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from fmx.runtime.scoring import Scoring
from fmx.runtime.stages import with_stand_ins
from tests.helpers import graph, operators, run

X = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def exported(network):
    fmx.export_model(network, "m.onnx", preprocessing={"size": 64, "mean": (0, 0, 0), "std": 1})
    return standardised(ModelFile.read("m.onnx"))


@cache
def from_timm(name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=4, **({"img_size": 64} if "vit" in name else {})).eval()
    return network, *exported(network)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_a_shrunk_graph_equals_pytorch_at_that_size_and_replays(name):
    network, model, card = from_timm(name)
    small = shrunk(model, (48, 48))
    if "vit" in name:
        network = copy.deepcopy(network)
        network.set_input_size(48)
        int8 = pack(quantize(small, observe(small, [X.numpy()], 1), "min-max"), card, "int8.onnx")
        kinds = [kernel.kind for kernel in open_session(int8, "cpu").kernels(X.numpy())]
        assert (
            kinds.count("QGemm") + kinds.count("MatMulIntegerToFloat") == 4 * len(network.blocks) and "Erf" not in kinds
        )
    expected = network(nn.functional.interpolate(X, 48, mode="bilinear")).detach().numpy()
    trainable = TrainableGraph(small)
    for actual in (run(small, X.numpy())[0], trainable(X).detach(), run(trainable.trained(), X.numpy())[0]):
        np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("size", [32, 24, 36])
@pytest.mark.parametrize("fold", [False, True])
def test_shrinking_the_centre_equals_pytorch_and_folds_where_the_stride_stays_whole(size, fold):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    small, centre = shrunk(exported(network.eval())[0], (size, size), (48, 48), fold), X[..., 8:-8, 8:-8]
    is_folded = "Resize" not in operators(small)
    assert is_folded == (fold and size != 36)
    averaged = nn.functional.avg_pool2d(centre.repeat_interleave(2, 2).repeat_interleave(2, 3), 96 // size)
    expected = network(averaged if is_folded else nn.functional.interpolate(centre, size, mode="bilinear")).detach()
    for actual in (run(small, X.numpy())[0], TrainableGraph(small)(X).detach()):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("before", "after", "fires"),
    [
        ((224, 224), (160, 160), True),
        ((192, 96), (128, 80), True),
        ((224, 28), (64, 24), True),
        ((59, 64), (32, 32), False),
    ],
)
def test_resizing_by_products_equals_pytorch(before, after, fires):
    signature = "(float[N,3,{},{}] input) => (float[N,3,H,W] out)".format(*before)
    small = shrunk(graph(signature, "out = Relu(input)"), after)
    run_pass(small, resize_as_products.rewrite)
    pictures = torch.rand(2, 3, *before, generator=torch.Generator().manual_seed(0))
    assert ("Resize" not in operators(small)) == fires
    expected = nn.functional.interpolate(pictures, after, mode="bilinear")
    np.testing.assert_allclose(run(small, pictures.numpy())[0], expected, atol=1e-4 if fires else 1e-2)


@pytest.mark.parametrize("conv_mlp", [False, True])
def test_a_convnext_shrinks_and_runs_only_its_perceptrons_in_int8(conv_mlp):
    torch.manual_seed(0)
    network = timm.models.ConvNeXt(depths=(1,) * 4, dims=(16,) * 4, conv_mlp=conv_mlp, num_classes=5).eval()
    for weight in network.parameters():  # the exporter leaves zero biases out, which gives another graph
        weight.data += 0.1 * torch.randn_like(weight)
    model, card = exported(network)
    small, expected = shrunk(model, (32, 32)), network(nn.functional.interpolate(X, 32, mode="bilinear")).detach()
    assert run_pass(small, pointwise_as_linear.rewrite).applied == 4 * conv_mlp
    for actual in (run(small, X.numpy())[0], TrainableGraph(small)(X).detach()):
        np.testing.assert_allclose(actual, expected, atol=2e-3)
    int8 = open_session(pack(quantize(small, observe(small, [X.numpy()], 1), "min-max"), card, "int8.onnx"), "cpu")
    kinds = [kernel.kind for kernel in int8.kernels(X.numpy())]
    assert kinds.count("QGemm") == 8 and "QLinearConv" not in kinds
    np.testing.assert_allclose(int8.run(X.numpy()), expected, atol=0.05)


@pytest.mark.parametrize(
    ("ports", "body", "pooled"),
    [
        ("float[N,3,4,4] x", "v = Relu(x) c = Conv(v, w) z = Flatten(c)", lambda v: v.mean((2, 3))),
        ("float[N,4,3] x", "v = LayerNormalization(x, s) z = Flatten(v)", lambda v: np.c_[v[:, 0], v.mean(1)]),
    ],
    ids=["maps", "tokens"],
)
def test_an_early_end_reads_the_average_and_drops_the_rest(ports, body, pooled):
    model = graph(f"({ports}) => (float[N,12] y)", f"{body} y = Neg(z)", w=(3, 3, 3, 3), s=(3,))
    (value,), rng = possible_exits(model), np.random.default_rng(0)
    x = rng.normal(size=(5, *graphs.sizes(model.graph.inputs[0]))).astype(np.float32)
    weight, bias = rng.normal(size=(12, feature_width(value))), rng.normal(size=12)
    ended = ended_at(model, value.name, weight, bias)
    assert not {"Conv", "Neg"} & set(operators(ended))
    for actual in (run(ended, x)[0], TrainableGraph(ended)(torch.tensor(x)).detach()):
        np.testing.assert_allclose(actual, pooled(run(graphs.up_to(model, value), x)[0]) @ weight.T + bias, atol=1e-5)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_the_feature_map_is_what_pytorch_pools_and_survives_int8(name):
    network, model, _ = from_timm(name)
    expected = network.forward_features(X).detach()
    expected = expected[:, 0, :, None, None] if "vit" in name else expected
    quantized = quantize(model, observe(model, [X.numpy()], 1), "min-max")
    assert feature_map_shape(model) == feature_map_shape(quantized) == expected.shape[1:]
    both = torch.cat([network(X).detach(), expected.flatten(1)], dim=1)
    for actual in (run(with_feature_map(model), X.numpy())[0], TrainableGraph(model, features=True)(X).detach()):
        np.testing.assert_allclose(actual, both, atol=1e-4)
    assert run(with_feature_map(quantized), X.numpy())[0].shape == both.shape


def test_windows_that_are_folded_into_the_batch_are_no_place_to_end():
    body = "w = Reshape(x, windows) v = LayerNormalization(w, s) y = Reshape(v, whole)"
    shapes = {"windows": np.array([-1, 2, 3]), "whole": np.array([-1, 12])}
    assert possible_exits(graph("(float[N,4,3] x) => (float[N,12] y)", body, s=(3,), **shapes)) == []


def test_a_size_that_is_built_into_the_weights_is_declined():
    with pytest.raises(Decline):
        shrunk(exported(nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.Flatten(), nn.Linear(128, 3)))[0], (48, 48))


def linear(classes, seed):
    return graph(
        f"(float[N,3,2,2] x) => (float[N,{classes}] y)",
        "f = Flatten(x) y = Gemm<transB=1>(f, w)",
        seed,
        w=(classes, 12),
    )


@pytest.mark.parametrize("whole_batch", [False, True])
@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize(("classes", "task"), [(4, "single-label"), (1, "single-label"), (3, "multi-label")])
def test_only_close_calls_reach_the_second_stage(classes, task, device, whole_batch):
    first, second, scoring = linear(classes, 0), linear(classes, 1), Scoring(task)
    batch = np.random.default_rng(0).normal(size=(24, 3, 2, 2)).astype(np.float32)
    quick, careful = run(first, batch)[0], run(second, batch)[0]
    is_close = scoring.margins(scoring.logits(quick)) < 0.5
    session = open_session(pack(staged(first, second, 0.5, scoring, whole_batch), Card(), "m.onnx"), device, exact=True)
    assert 0 < is_close.sum() < len(batch)
    for rows in (slice(None), is_close, ~is_close):
        np.testing.assert_allclose(
            session.run(batch[rows]), np.where(is_close[:, None], careful, quick)[rows], atol=1e-5
        )


@pytest.mark.parametrize(("device", "whole_batch"), [("cpu", False), ("openvino", True)])
@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_a_second_stage_goes_on_from_where_the_first_stops(name, device, whole_batch):
    (_, whole, card), rng = from_timm(name), np.random.default_rng(0)
    exits, batch = possible_exits(whole), X.numpy() * np.arange(1, 5, dtype=np.float32)[:, None, None, None]
    for value in exits[len(exits) // 2 :][:2]:
        first = ended_at(whole, value.name, rng.normal(size=(4, feature_width(value))), np.zeros(4))
        quick = run(first, batch)[0]
        margin = float(np.median(leads := Scoring().margins(quick)))
        both = pack(staged(first, whole, margin, Scoring(), whole_batch, shared_values(first, whole)), card, "m.onnx")
        expected = np.where(leads[:, None] < margin, run(whole, batch)[0], quick)
        np.testing.assert_allclose(open_session(both, device, exact=True).run(batch), expected, rtol=1e-3, atol=1e-4)
        assert sum(layer.flops for layer in both.layers) < 1.02 * total_flops(whole)


def test_stand_ins_go_on_as_often_as_real_pictures_did():
    card = Card(preprocessing=Preprocessing(channels=3, size=(2, 2)), second_stage=SecondStage(margin=99, share=0.25))
    timed, inputs = with_stand_ins(pack(staged(linear(4, 0), linear(4, 1), 99, Scoring()), card, "m.onnx"))
    went_on = np.isclose(open_session(timed).run(inputs), run(linear(4, 1), inputs)[0], atol=1e-5).all(axis=1)
    assert went_on.mean() == 0.25


def test_a_residual_branch_is_dropped_and_a_projection_is_not():
    body = "a = Conv(x, w) r = Relu(a) b = Conv(r, v) s = Add(b, r) t = Relu(s)"
    body += " c = Conv(t, v) d = Conv(t, v) y = Add(c, d)"
    weight = np.random.default_rng(0).normal(size=(4, 4, 1, 1)).astype(np.float32)
    model, expected = (
        graph("(float[N,3,64,64] x) => (float[N,4,64,64] y)", text, w=(4, 3, 1, 1), v=weight)
        for text in (body, body.replace("Add(b, r)", "Identity(r)"))
    )
    assert residual_branches(model) == {"s.layer": 0}
    dropped = without(model, ["s.layer"], {})
    assert operators(dropped) == ["Conv", "Relu", "Conv", "Conv", "Add"]
    np.testing.assert_allclose(run(dropped, X.numpy())[0], run(expected, X.numpy())[0], atol=1e-5)


def test_a_gate_gives_way_to_its_mean_and_a_swish_inside_it_is_no_gate():
    body = "r = Relu(x) p = GlobalAveragePool(r) s = Sigmoid(p) swish = Mul(p, s) c = Conv(swish, v) g = Sigmoid(c)"
    weight = np.random.default_rng(0).normal(size=(3, 3, 1, 1)).astype(np.float32)
    model = graph("(float[N,3,64,64] x) => (float[N,3,64,64] y)", f"{body} m = Mul(r, g) y = Conv(m, v)", v=weight)
    assert gates(model) == {"m.layer": 1}
    x = X.numpy()[:1]
    mean = run(graphs.up_to(model, model.graph.node("g.layer").outputs[0]), x)[0][0]
    dropped = without(model, ["m.layer"], {"m.layer": mean})
    assert operators(dropped) == ["Relu", "Conv"]
    np.testing.assert_allclose(run(dropped, x)[0], run(model, x)[0], atol=1e-5)
