import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn

from fmx.core.errors import FmxError
from fmx.models.architectures import ModelSpec, load_model
from fmx.models.googlenet import GoogLeNet
from fmx.models.resnet import ResidualBlock

UNIT = {"size": 8, "mean": (0,), "std": (1,)}
USER_CODE = """
from torch import nn
from layers import WIDTH
def net(num_classes=2, in_channels=3):
    return nn.Sequential(nn.Conv2d(in_channels, WIDTH, 8), nn.Flatten(), nn.Linear(WIDTH, num_classes))
"""


def test_googlenet_has_the_tutorials_layout():
    torch.manual_seed(0)
    network, x, shapes = GoogLeNet(), torch.zeros(1, 1, 224, 224), []
    for block in network.children():
        x = block(x)
        shapes.append(tuple(x.shape[1:]))
    assert shapes == [(64, 56, 56), (192, 30, 30), (480, 15, 15), (832, 8, 8), (10,)]
    assert sum(weight.numel() for weight in network.parameters()) == 5_927_850
    weights = network.state_dict()
    assert weights["block4.3.p2_1.weight"].shape == (128, 512, 1, 1)
    assert weights["block2.2.weight"].std() == pytest.approx((2 / (192 * 9)) ** 0.5, rel=0.02)
    assert weights["block5.4.weight"].std() == pytest.approx(0.01, rel=0.05)
    assert not any(value.any() for key, value in weights.items() if key.endswith("bias"))


def test_the_flowers_variant_is_recognised_from_its_checkpoint():
    torch.save(GoogLeNet(3, 5, padding=1).state_dict(), "flowers.pth")
    network, card, *_ = load_model("flowers.pth", ModelSpec())
    assert network.block3[0](network.block2(network.block1(torch.zeros(1, 3, 224, 224)))).shape == (1, 256, 28, 28)
    assert card.preprocessing.channels == 3 and not card.preprocessing.garment


def test_unknown_padding_is_asked_for():
    torch.save(GoogLeNet(3, 7, width=0.25).state_dict(), "other.pth")
    with pytest.raises(FmxError, match="--padding"):
        load_model("other.pth", ModelSpec())
    assert load_model("other.pth", ModelSpec(options={"padding": 1}))[0].block2[2].padding == (1, 1)


def test_the_shared_residual_block_has_one_convolution():
    assert sum(isinstance(layer, nn.Conv2d) for layer in ResidualBlock(3, shared=True).modules()) == 1


@pytest.mark.parametrize("aux", [True, False])
def test_torchvision_googlenet_needs_transform_input_and_drops_its_auxiliary_heads(aux):
    original = torchvision.models.googlenet(num_classes=4, aux_logits=aux, transform_input=True, init_weights=False)
    torch.save(original.state_dict(), "tv.pth")
    with pytest.raises(FmxError, match="--transform-input"):
        load_model("tv.pth", ModelSpec(arch="torchvision:googlenet"))
    network, card, *_ = load_model("tv.pth", ModelSpec(arch="torchvision:googlenet", options={"transform_input": True}))
    x = torch.rand(1, 3, 32, 32)
    assert torch.equal(network(x), original.eval()(x))
    assert card.source.options == {"transform_input": True}
    assert not any(key.startswith("aux") for key in network.state_dict())


def test_timm_takes_channels_and_classes_from_the_checkpoint_and_asks_for_the_rest():
    original = timm.create_model("resnet10t", in_chans=1, num_classes=6).eval()
    torch.save(original.state_dict(), "timm.pth")
    with pytest.raises(FmxError, match="--mean, --std"):
        load_model("timm.pth", ModelSpec(arch="timm:resnet10t"))
    network, card, *_ = load_model("timm.pth", ModelSpec(arch="timm:resnet10t", preprocessing=UNIT))
    x = torch.rand(1, 1, 32, 32)
    assert torch.equal(network(x), original(x)) and card.preprocessing.shape == (1, 8, 8)


def test_a_users_file_named_models_py_is_fitted_to_the_checkpoint(tmp_path):
    Path("models.py").write_text(USER_CODE)
    Path("layers.py").write_text("WIDTH = 4")
    torch.save(nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten(), nn.Linear(4, 7)).state_dict(), "own.pth")
    arch = f"{tmp_path}/models.py:net"
    with pytest.raises(FmxError, match="--size, --mean, --std"):
        load_model("own.pth", ModelSpec(arch=arch))
    network, card, *_ = load_model("own.pth", ModelSpec(arch=arch, preprocessing=UNIT))
    assert network(torch.rand(1, 1, 8, 8)).shape == (1, 7)
    assert card.source.architecture == "models.py:net"


@pytest.mark.parametrize(
    ("arch", "cause"),
    [("torchvision:resnet81", "did you mean"), ("timm:nope", "no model"), ("alexnet", "unknown"), ("x.py:f", "exist")],
)
def test_a_wrong_architecture_names_the_cause(arch, cause):
    with pytest.raises(FmxError, match=cause):
        load_model(None, ModelSpec(arch=arch))


NAMED_LAYERS = """
import sys, torch, safetensors.torch
class Net(torch.nn.Module):
    def __init__(self, num_classes=10):
        super().__init__()
        self.fc, self.classifier = torch.nn.Linear(64, 20), torch.nn.Linear(20, num_classes)
    def forward(self, x):
        return self.classifier(self.fc(x.flatten(1)))
if __name__ == "__main__":
    network = Net(5)
    torch.save(network, "whole.pth")
    safetensors.torch.save_file(network.state_dict(), "sorted.safetensors")
"""


def test_a_training_scripts_own_pickle_and_sorted_safetensors_give_the_same_logits():
    Path("script.py").write_text(NAMED_LAYERS)
    subprocess.run([sys.executable, "script.py"], check=True)
    with pytest.raises(FmxError, match="needs its classes"):
        load_model("whole.pth", ModelSpec(trust_pickle=True))
    spec, x = ModelSpec(arch="script.py:Net", preprocessing=UNIT, trust_pickle=True), torch.rand(1, 1, 8, 8)
    assert torch.equal(load_model("whole.pth", spec)[0](x), load_model("sorted.safetensors", spec)[0](x))
