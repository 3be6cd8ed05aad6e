"""Rewritten transformers, against the graphs that they came from."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers

import fmx
from fmx.graph import graphs
from fmx.graph.layer_table import total_flops
from fmx.graph.packing import pack
from fmx.graph.passes import fast_stem, patches_as_linear
from fmx.graph.probe import Probe
from fmx.graph.simplification import run_passes
from fmx.graph.staging import staged
from fmx.graph.trainable import TrainableGraph
from fmx.graph.transformers.writing import lean, with_merged_tokens
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.techniques.precision.calibration import observe
from fmx.optimizer.techniques.precision.int8 import quantize
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from fmx.runtime.scoring import Scoring
from tests.helpers import graph, operators, run

X = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
NETWORKS = {
    "timm": lambda: timm.models.VisionTransformer(32, 8, num_classes=5, embed_dim=32, depth=2, num_heads=2),
    "torchvision": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=5),
    "transformers": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, num_labels=5, **SMALL)
    ),
}


def exported(network):
    torch.manual_seed(0)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    fmx.export_model(network, "m.onnx", preprocessing={"size": 32, "mean": (0, 0, 0), "std": 1})
    return standardised(ModelFile.read("m.onnx"))[0]


@pytest.mark.parametrize("library", NETWORKS)
def test_lean_blocks_give_the_same_logits_and_end_on_the_class_token_alone(library):
    model = exported(NETWORKS[library]())
    np.testing.assert_allclose(run(lean(model), X.numpy())[0], run(model, X.numpy())[0], atol=1e-4)
    assert [graphs.sizes(node.outputs[0]) for node in lean(model).graph if node.op_type == "Softmax"][-1] == (2, 1, 17)


@pytest.mark.parametrize("library", NETWORKS)
def test_patches_become_rows_for_a_linear_layer(library):
    model = exported(NETWORKS[library]())
    expected, flops = run(model, X.numpy())[0], total_flops(model)
    reports = run_passes(model, (fast_stem.rewrite, patches_as_linear.rewrite))
    assert [each.applied for each in reports] == [0, 1] and "Conv" not in operators(model)
    np.testing.assert_allclose(run(model, X.numpy())[0], expected, atol=1e-4)
    assert total_flops(model) == flops

    patches = next(node.inputs[0].name for node in model.graph if node.op_type == "Gemm")
    assert observe(model, [X.numpy()], 1, widest_covariance=32)[patches].covariance.shape == (192, 192)


@pytest.mark.parametrize(("side", "stride", "count"), [(12, 2, 25), (14, 4, 9)], ids=["overlapping", "with a rest"])
def test_patches_that_do_not_tile_the_picture_stay_a_convolution(side, stride, count):
    body = f"c = Conv<strides=[{stride},{stride}]>(x, w) r = Reshape(c, s) y = Transpose<perm=[0,2,1]>(r)"
    constants = {"w": np.ones((5, 3, 4, 4), np.float32), "s": np.array([0, 5, count])}
    model = graph(f"(float[N,3,{side},{side}] x) => (float[N,{count},5] y)", body, **constants)
    assert run_passes(model, (patches_as_linear.rewrite,))[0].applied == 0


def test_with_tokens_first_the_heads_are_read_in_place():
    model = exported(NETWORKS["timm"]())
    rewritten, file = lean(model, tokens_first=True), ModelFile.read("m.onnx")
    np.testing.assert_allclose(run(rewritten, X.numpy())[0], run(model, X.numpy())[0], atol=1e-4)
    assert total_flops(rewritten) == total_flops(lean(model))
    kinds = [each.kind for each in open_session(pack(rewritten, file.card, file.path), "cpu").kernels(X.numpy())]
    assert kinds.count("FusedMatMul") == 4


def test_merging_tokens_multiplies_no_denormal_numbers():
    merged = with_merged_tokens(exported(NETWORKS["timm"]()), {0: 0.5})
    factors = [node.inputs[0] for node in merged.graph if "merge/MatMul" in node.name]
    smallest = [np.abs(each).min() for each in Probe(merged, factors)(X.numpy() - 0.5).values()]
    assert len(smallest) == 2 and min(smallest) > 1e-20


@pytest.mark.parametrize("tokens_first", [False, True])
def test_merging_tokens_that_are_alike_changes_little_and_can_be_trained(tokens_first):
    network = NETWORKS["timm"]()
    network.pos_embed = None
    model = exported(network)
    merged = with_merged_tokens(model, {0: 0.25}, tokens_first)
    halves = X[:, :, :8, :16].repeat(1, 1, 4, 2)  # two kinds of patch
    np.testing.assert_allclose(run(merged, halves.numpy())[0], run(model, halves.numpy())[0], atol=0.01)
    assert total_flops(merged) < 0.85 * total_flops(lean(model))
    trainable = TrainableGraph(merged)
    np.testing.assert_allclose(trainable(X).detach(), run(merged, X.numpy())[0], atol=1e-3)
    trainable(X).square().sum().backward()
    assert trainable.layers[0].weight.grad.abs().sum() > 0


def test_an_int8_second_stage_gives_on_openvino_what_it_gives_alone():
    model, file = lean(exported(NETWORKS["timm"]())), ModelFile.read("m.onnx")
    second = quantize(model, observe(model, [X.numpy()], 1), "min-max")
    forms = (pack(each, file.card, file.path) for each in (second, staged(model, second, 1e9, Scoring())))
    alone, joined = (open_session(each, "openvino", exact=True).run(X.numpy()) for each in forms)
    np.testing.assert_allclose(joined, alone, atol=1e-4)
