"""Checkpoints as timm, torchvision, Lightning and Hugging Face write them."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

import fmx
from fmx.models.architectures import ModelSpec, load_model
from tests.helpers import COLOURS

X = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
UNIT = {"size": 64, "mean": 0, "std": 1}


def resnet(**arguments):
    network = timm.create_model("test_resnet", num_classes=3, **arguments).eval()
    nn.init.normal_(network.fc.weight)
    return network


def under(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


def loaded(content, arch="timm:test_resnet", **spec):
    torch.save(content, "saved.pth")
    return load_model("saved.pth", ModelSpec(arch=arch, **spec))


@pytest.mark.parametrize(
    "save",
    [
        lambda plain, ema: {"state_dict": plain.state_dict(), "state_dict_ema": under("module.", ema)},
        lambda plain, ema: {"model": plain.state_dict(), "model_ema": under("module.", ema) | {"n_averaged": X[0, 0]}},
        lambda plain, ema: {"state_dict": under("model.", plain) | under("ema_model.", ema)},
        lambda plain, ema: {"meta": {}, "state_dict": ema.state_dict(), "ema_state_dict": under("module.", plain)},
    ],
)
def test_averaged_weights_are_the_ones_loaded(save):
    plain, ema = resnet(), resnet()
    assert torch.equal(loaded(save(plain, ema)).module(X), ema(X))


@pytest.mark.parametrize("nested", [True, False])
def test_two_networks_are_an_error_until_one_is_named(nested):
    first, second = resnet(), resnet()
    content = {"teacher": first.state_dict(), "student": second.state_dict()}
    content = content if nested else under("teacher.", first) | under("student.", second)
    with pytest.raises(fmx.FmxError, match=r"teacher.*student.*--weights"):
        loaded(content)
    assert torch.equal(loaded(content, weights="student").module(X), second(X))


def test_any_prefix_and_a_loss_are_dropped_but_never_a_layer():
    network = resnet()
    weights = under("wrapper.cnn.", network) | {"criterion.weight": torch.ones(3), "val_acc.tp": torch.ones(1)}
    assert torch.equal(loaded({"state_dict": weights, "best": np.float64(0.9)}).module(X), network(X))
    with pytest.raises(fmx.FmxError, match=r"wrapper\.head\.weight.*FILE\.py"):
        loaded(weights | under("wrapper.head.", nn.Linear(3, 3)))


@pytest.mark.parametrize(
    "extra",
    [
        {"classes": list(COLOURS)},
        {"class_to_idx": {"blue": 2, "red": 0, "green": 1}},
        {"hyper_parameters": {"class_names": COLOURS}},
    ],
)
def test_saved_class_names(extra):
    assert loaded({"state_dict": resnet().state_dict(), **extra}).card.labels == COLOURS


def test_timms_arguments_are_used_with_no_flag_at_all():
    network = resnet(global_pool="avgmax")
    args = Namespace(model="test_resnet", gp="avgmax", img_size=64, mean=[0.2] * 3, std=None, crop_pct=1.0)
    module, card, assumed, _ = loaded({"arch": "test_resnet", "state_dict": network.state_dict(), "args": args}, None)
    assert torch.equal(module(X), network(X)) and assumed == {"std", "filter", "labels"}
    assert (card.preprocessing.size, card.preprocessing.mean) == ((64, 64), (0.2,) * 3)


@pytest.mark.parametrize(
    ("name", "place", "head"),
    [
        ("resnet18", "fc", nn.Sequential(nn.Dropout(), nn.Linear(512, 5))),
        (
            "resnet18",
            "fc",
            nn.Sequential(nn.Linear(512, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 5)),
        ),
        ("mobilenet_v3_small", "classifier", nn.Linear(576, 5)),
        ("mobilenet_v3_small", "classifier.3", nn.Sequential(nn.Dropout(), nn.Linear(1024, 5))),
        (
            "mobilenet_v3_small",
            "classifier",
            nn.Sequential(nn.Linear(576, 9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 5)),
        ),
        ("squeezenet1_1", "classifier.1", nn.Conv2d(512, 5, 1)),
    ],
)
def test_a_replaced_head(name, place, head):
    network = torchvision.models.get_model(name)
    network.set_submodule(place, head)
    assert torch.equal(loaded(network.state_dict(), f"torchvision:{name}").module(X), network.eval()(X))


def test_a_transformer_at_another_size():
    network = timm.create_model("test_vit", img_size=64, num_classes=3).eval()
    module, card, *_ = loaded(network.state_dict(), "timm:test_vit")
    assert card.preprocessing.size == (64, 64) and torch.equal(module(X), network(X))
    assert loaded(network.state_dict(), "timm:test_vit", preprocessing={"size": 32}).module(X[..., :32, :32]).shape == (
        2,
        3,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["TorchScript", "torch.export"])
def test_a_program_is_exported_only_when_trusted(kind):
    network = resnet()
    if kind == "TorchScript":
        torch.jit.trace(network, X[:1]).save("saved.pt2")
    else:
        torch.export.save(torch.export.export(network, (X[:1],)), "saved.pt2")
    with pytest.raises(fmx.FmxError, match=f"{kind} program.*--trust-pickle"):
        fmx.export_checkpoint("saved.pt2", "m.onnx", ModelSpec(preprocessing=UNIT))
    fmx.export_checkpoint("saved.pt2", "m.onnx", ModelSpec(preprocessing=UNIT, trust_pickle=True))
    np.testing.assert_allclose(fmx.Classifier("m.onnx").logits(X.numpy()), network(X).detach(), atol=1e-4)


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875),
        lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
        lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 39}, crop_size=32),
    ],
)
def test_a_hugging_face_folder_agrees_with_its_pipeline(cli, processor):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(COLOURS))
    )
    transformers.ResNetForImageClassification(config).save_pretrained("folder")
    processor().save_pretrained("folder")
    assert cli("export", "folder", "-o", "m.onnx").status == 0
    photo = Image.fromarray(np.random.default_rng(1).integers(0, 256, (5, 7, 3), np.uint8)).resize((131, 90))
    expected = {each["label"]: each["score"] for each in transformers.pipeline("image-classification", "folder")(photo)}
    actual = {each.label: each.confidence for each in fmx.Classifier("m.onnx").predict(photo)[0].top}
    assert actual == pytest.approx(expected, abs=1e-3)


def test_lightnings_hyperparameters_and_its_data_modules():
    network, saved = resnet(global_pool="max"), {"image_size": 64, "class_names": list(COLOURS)}
    content = {"state_dict": under("net.", network), "hyper_parameters": {"global_pool": "max"}}
    module, card, *_ = loaded(content | {"datamodule_hyper_parameters": saved})
    assert torch.equal(module(X), network(X)) and (card.labels, card.preprocessing.size) == (COLOURS, (64, 64))


@pytest.mark.parametrize(
    ("name", "signature", "width"), [("kwargs", "**all", "all['width']"), ("cfg", "cfg", "cfg.width")]
)
def test_a_constructor_gets_its_hyperparameters_as_lightning_gives_them(name, signature, width):
    Path("lit.py").write_text(f"from torch import nn\ndef net({signature}): return nn.Conv2d(3, {width}, 1)")
    content = {"state_dict": nn.Conv2d(3, 7, 1).state_dict(), "hyper_parameters": {"width": 7}, "hparams_name": name}
    assert loaded(content, "lit.py:net", preprocessing=UNIT).module.out_channels == 7


def test_only_position_embeddings_state_a_size():
    network = timm.create_model("test_vit", global_pool="avg", num_classes=3).eval()
    assert "size" not in loaded(network.state_dict(), "timm:test_vit").assumed
    name = "swin_tiny_patch4_window7_224"
    assert "size" in loaded(timm.create_model(name, num_classes=3).state_dict(), f"timm:{name}").assumed


def test_a_swin_folder_also_when_its_weights_file_is_named():
    config = transformers.SwinConfig(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4, num_labels=3)
    transformers.SwinForImageClassification(config).save_pretrained("folder")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("folder")
    assert fmx.export_checkpoint("folder/model.safetensors", "m.onnx").card.preprocessing.size == (32, 32)
