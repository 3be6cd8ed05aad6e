"""`make zoo`. With FMX_PHOTOS set to a folder of photos, it also downloads timm's weights and compares pipelines."""

import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import fmx
from fmx.graph import graphs
from fmx.graph.channels import map_channels
from fmx.graph.layer_table import flops
from fmx.graph.simplification import PLAIN_BRANCHES, run_passes
from fmx.models.googlenet import GoogLeNet
from fmx.optimizer.techniques.pruning.pruner import Pruner, Subject
from tests.helpers import run, sample

pytestmark = pytest.mark.zoo

INCEPTION = {"transform_input": True, "init_weights": False}


def settled(network, size):
    """Random weights give vanishing logits until BatchNorm has seen data."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    recipe = fmx.Preprocessing(channels=3, size=(size, size), mean=(0.45,), std=(0.225,))
    pictures = torch.from_numpy(sample().select(slice(8)).tensor(recipe))
    with torch.no_grad():
        network.train()(torch.cat([pictures, torch.randn(2, 3, size, size)]))
    torch.save(network.state_dict(), "zoo.pth")


def export(arch, size, **options):
    spec = fmx.ModelSpec(arch=arch, options=options, preprocessing={"size": size})
    result = fmx.export_checkpoint("zoo.pth", "zoo.onnx", spec)
    return result, {report.name: report.applied for report in result.passes}


@pytest.mark.parametrize(
    ("name", "size"), [*(("googlenet", size) for size in (28, 29, 32, 224)), ("inception_v3", 299)]
)
def test_torchvision_inception_networks(name, size):
    torch.manual_seed(0)
    settled(torchvision.models.get_model(name, num_classes=7, **INCEPTION), 299 if size == 299 else 64)
    result, applied = export(f"torchvision:{name}", size, transform_input=True)
    assert applied["activation-after-concat"] >= 9 and len(result.card.labels) == 7


def test_the_rgb_googlenet():
    settled(GoogLeNet(3, 5, padding=1), 32)
    assert export("googlenet", 224)[1]["activation-after-concat"] == 9


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "mobilenet_v3_small", "efficientnet_b0"])
def test_torchvision_networks(name):
    torch.manual_seed(0)
    settled(torchvision.models.get_model(name), 96)
    assert export(f"torchvision:{name}", 96)[0].card.labels[1] == "goldfish"


@pytest.mark.parametrize(
    "name", ["resnet18", "densenet121", "mobilenet_v3_small", "efficientnet_b0", "squeezenet1_1", "regnet_y_400mf"]
)
def test_torchvision_networks_can_be_pruned(name):
    torch.manual_seed(0)
    settled(torchvision.models.get_model(name, num_classes=10), 96)
    result = export(f"torchvision:{name}", 96)[0]
    model = graphs.tidy(graphs.deserialize(result.path.read_bytes()))
    run_passes(model, PLAIN_BRANCHES)
    *batches, unseen = (each.tensor(result.card.preprocessing) for each in sample().batches(8))
    costs = {node.name: flops(node) for node in model.graph}
    pruned = Pruner(Subject(model, map_channels(model), batches, costs, 2)).prune(1.1)
    assert sum(map(flops, pruned.graph)) < 0.95 * sum(map(flops, model.graph))
    assert np.corrcoef(run(pruned, unseen)[0].ravel(), run(model, unseen)[0].ravel())[0, 1] > 0.5


def test_a_freshly_initialised_network_with_vanishing_logits():
    torch.save(torchvision.models.efficientnet_b0(num_classes=4).state_dict(), "zoo.pth")
    assert export("torchvision:efficientnet_b0", 64)[0].parity.tolerance < 1e-8


def test_a_small_vit():
    settled(timm.create_model("vit_tiny_patch16_224", num_classes=5), 224)
    assert len(export("timm:vit_tiny_patch16_224", 224)[0].card.labels) == 5


@pytest.mark.skipif("FMX_PHOTOS" not in os.environ, reason="set FMX_PHOTOS to a folder of photos")
@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "inception_v3.tv_in1k", "mobilenetv3_small_100.lamb_in1k"]
)
def test_file_to_label_agrees_with_timms_pipeline(name):
    fmx.export_checkpoint(path="zoo.onnx", spec=fmx.ModelSpec(arch=f"timm:{name}"))
    network, paths = timm.create_model(name, pretrained=True).eval(), list(fmx.find_images([os.environ["FMX_PHOTOS"]]))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        expected = [network(transform(Image.open(path).convert("RGB"))[None]).argmax().item() for path in paths]
    agreement = np.mean(np.equal(expected, [each.index for each in fmx.Classifier("zoo.onnx").predict(paths)]))
    print(f"{name}: {agreement:.1%} of {len(paths)}")
    assert agreement >= 0.995
