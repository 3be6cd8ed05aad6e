import copy
import shutil
import sys
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

import fmx
from fmx.data.data_folders import SAMPLE
from fmx.data.labels import FASHION_MNIST
from fmx.export.parity import compare
from fmx.models.architectures import ModelSpec, load_model
from fmx.models.googlenet import Inception
from fmx.models.resnet import ResidualBlock
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from tests.helpers import ROOT, SMALL_RECIPE, sample


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_parity(module, path, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(5))
    actual = ort.InferenceSession(path).run(["logits"], {"input": x.numpy()})[0]
    np.testing.assert_allclose(actual, copy.deepcopy(module).eval()(x).detach(), rtol=0, atol=1e-4)


def with_fault(path, weight_name, change):
    model = onnx.load(path)
    tensor = next(each for each in model.graph.initializer if each.name == weight_name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), weight_name))
    onnx.save(model, "faulty.onnx")
    return "faulty.onnx"


def test_the_whole_network_is_one_clean_verified_file(googlenet):
    assert [each.name for each in googlenet.path.parent.iterdir()] == ["model.onnx"]
    assert_parity(load_model(None, ModelSpec())[0], shutil.copy(googlenet.path, "copy.onnx"), (5, 1, 224, 224))
    model = onnx.load("copy.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert googlenet.passes[0].nodes_before == 139 and len(model.graph.node) <= 112
    assert {node.domain for node in model.graph.node} == {""} and model.opset_import[0].version == 18
    content = googlenet.path.read_bytes()
    assert not any(text.encode() in content for text in (str(ROOT), sys.prefix, '.py"', "pkg.torch"))
    assert googlenet.card.labels == FASHION_MNIST and googlenet.parity.accuracy > 0.8


def test_inspect_counts_and_groups(googlenet, small, cli):
    result = fmx.inspect(googlenet.path)
    assert (result.parameters, round(result.flops / 1e9, 2), len(result.blocks)) == (5_927_850, 3.45, 9)
    text = cli("inspect", "-m", small[1].path).out
    assert "32x14x14 | 64x14x14 | 16x14x14 | 16x14x14 -> 128x14x14" in text
    assert "128x7x7 + 128x7x7 -> 128x7x7" in text


@pytest.mark.parametrize(("target", "convolutions"), [("cpu", 6), ("cuda", 4)])
def test_one_inception_block(target, convolutions):
    block = Inception(8, (4, 6, 8, 2, 4, 4))
    fmx.export_model(block, "block.onnx", input_shape=(1, 8, 9, 9), target=target)
    assert_parity(block, "block.onnx", (4, 8, 9, 9))
    assert sum(node.op_type == "Conv" for node in onnx.load("block.onnx").graph.node) == convolutions


@pytest.mark.parametrize("shared", [False, True])
def test_a_residual_block_in_training_mode_exports_as_in_eval_and_is_untouched(shared):
    block = ResidualBlock(3, shared)
    block(3 * torch.randn(4, 3, 8, 8) + 1)
    before = copy.deepcopy(block.state_dict())
    fmx.export_model(block, "block.onnx", input_shape=(4, 3, 100, 100))
    assert block.training and all(torch.equal(value, before[key]) for key, value in block.state_dict().items())
    assert_parity(block, "block.onnx", (4, 3, 100, 100))


@pytest.mark.parametrize(
    "layer",
    [nn.MaxPool2d(1, 2, ceil_mode=True), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveAvgPool2d(7)],
    ids=repr,
)
def test_awkward_pooling_equals_pytorch(layer):
    network = nn.Sequential(nn.Conv2d(2, 2, 1), layer, nn.Conv2d(2, 2, 1))
    fmx.export_model(network, "pool.onnx", input_shape=(1, 2, 12, 12))
    assert_parity(network, "pool.onnx", (5, 2, 12, 12))


def nan_network():
    network = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1), nn.Flatten())
    network[1].weight.data[0] = torch.nan
    return network


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Forward(lambda x: nn.functional.dropout(x, training=True)), "two PyTorch runs disagree"),
        (Forward(lambda x: x.view(1, -1)), "fixes the batch size"),
        (Forward(lambda x: x.mean((2, 3), keepdim=True).squeeze()), "not x.squeeze"),
        (Forward(lambda x: x.argmax(1)), "leave out the argmax"),
        (Forward(lambda x: x if len(x) == 2 else -x), "cannot export|verification failed"),
        (nan_network(), r"diverges is 1 \(NaN"),
    ],
)
def test_a_model_that_cannot_be_right_is_refused_and_the_earlier_file_stays(module, cause):
    Path("model.onnx").write_bytes(b"earlier")
    with pytest.raises(fmx.FmxError, match=cause):
        fmx.export_model(module, "model.onnx", input_shape=(1, 2, 4, 4))
    assert [(each.name, each.read_bytes()) for each in Path().iterdir()] == [("model.onnx", b"earlier")]


def test_verify_names_a_corrupted_layer_of_the_googlenet(googlenet, cli):
    faulty = with_fault(googlenet.path, "block4.1.p2_2.bias", lambda bias: bias + np.float32(0.05))
    result = cli("verify", "-m", faulty, "--json")
    assert result.status == 1 and not result.records[0]["passed"]
    assert "block4.1.p2_2" in result.records[0]["first_divergence"]


def test_tolerances_scale_down_with_tiny_logits():
    network = nn.Sequential(nn.Flatten(), nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3))
    for weight in network[3].parameters():
        weight.data *= 1e-7
    fmx.export_model(network, "tiny.onnx", input_shape=(1, 8))
    parity = compare(
        network, open_session(ModelFile.read(with_fault("tiny.onnx", "3.bias", lambda bias: 2 * bias)), "cpu")
    )
    assert not parity.passed and parity.max_abs_error < 1e-6 and parity.first_divergence == "3"


def test_a_pass_shows_the_tolerance_that_its_largest_error_was_held_to(small, monkeypatch):
    errors, tolerances = cycle([0.9e-3, 4e-3]), cycle([1e-3, 1e-2])  # the first comes nearer to failing
    monkeypatch.setattr("fmx.export.parity._run", lambda _, __, expected: expected + next(errors))
    monkeypatch.setattr("fmx.export.parity.tolerance_for", lambda *_: next(tolerances))
    parity = compare(small[0], open_session(ModelFile.read(small[1].path), "cpu"))
    assert parity.passed and "largest error 0.004 (tolerance 0.01)" in str(parity)


def test_labelled_pictures_catch_preprocessing_that_both_sides_get_wrong(small, monkeypatch):
    monkeypatch.setattr("fmx.export.mismatches._SIDES", (28, 32))  # the larger ones take most of the time
    assert fmx.evaluate(SAMPLE, small[1].path).top1 > 0.5
    wrong = {"size": 28, "mean": (1,), "std": (0.01,)}
    with pytest.raises(fmx.FmxError, match=r"given --mean 1 --std 0\.01 does not fit.*with --mean 0 --std 1"):
        fmx.export_model(small[0], "wrong.onnx", preprocessing=wrong, labels=FASHION_MNIST, data=SAMPLE)


def test_a_wrong_label_count_is_an_error(small):
    with pytest.raises(fmx.FmxError, match="2 labels, but the model has 10"):
        fmx.export_model(small[0], "x.onnx", preprocessing=SMALL_RECIPE, labels=["a", "b"])


def test_the_classifier_agrees_with_pytorch_from_the_picture(small):
    pictures = sample().select(slice(9))
    expected = small[0](torch.from_numpy(pictures.pictures.read(0, 9) / np.float32(255))[:, None]).softmax(1).max(1)
    predictions = fmx.Classifier(small[1].path).predict(map(pictures.picture, range(9)))
    assert [each.index for each in predictions] == expected.indices.tolist()
    assert [each.confidence for each in predictions] == pytest.approx(expected.values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [((nn.Flatten(), nn.Linear(48, 3)), "2 labels"), ((nn.Conv2d(3, 2, 3),), "Flatten")],
)
def test_outputs_that_are_not_class_scores_are_refused(layers, cause):
    recipe = {"size": 4, "mean": (0, 0, 0), "std": 1}
    with pytest.raises(fmx.FmxError, match=cause):
        fmx.export_model(nn.Sequential(*layers), "x.onnx", preprocessing=recipe, labels=["a", "b"])


def test_a_module_with_pruning_hooks():
    from torch.nn.utils import prune

    layer = prune.l1_unstructured(nn.Conv2d(2, 4, 3), "weight", 0.5)
    assert fmx.export_model(layer, "x.onnx", input_shape=(1, 2, 5, 5)).parity.passed


def test_a_convolution_keeps_its_name_when_batch_norm_is_folded_in(small):
    names = [layer.name for layer in fmx.inspect(small[1].path).layers if layer.op == "Conv"]
    assert sorted(names) == sorted(name for name, layer in small[0].named_modules() if isinstance(layer, nn.Conv2d))
