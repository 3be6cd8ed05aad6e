from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision

import fmx
from fmx.core.card import Preprocessing
from fmx.data.data_folders import open_dataset
from fmx.models.checkpoints import read_checkpoint
from fmx.training import settings
from fmx.training.augment import collaged
from fmx.training.fine_tuner import FineTuner
from fmx.training.schedule import Stage
from fmx.training.trainer import Trainer, expected_draws
from tests.helpers import COLOURS, colour_folders, sample, swatch


@pytest.fixture
def start():
    torch.manual_seed(0)
    torch.save(weights := timm.create_model("test_vit").state_dict(), "start.pth")
    colour_folders("data/train", count=16), colour_folders("data/val", count=3)
    return weights


def test_fine_tuning_starts_with_no_denormal_weights():
    network = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Linear(1, 2))
    network[0].weight.data = torch.tensor([[1e-40, -1e-9, 1]])
    weight = FineTuner(network, torch.device("cpu")).weights()["0.weight"]
    assert torch.equal(weight, torch.tensor([[0, -1e-9, 1]]))


def test_three_commands_need_only_the_data(cli, start, monkeypatch):
    monkeypatch.setattr(settings, "PHOTO_NETWORK", "timm:test_vit")
    trained = cli("train", "--data", "data", "--pretrained", "start.pth", "--epochs", 6, "--size", 32)
    assert "48 images, and 9 for validation" in trained.err and "top-1 100.00%" in trained.out
    weights = read_checkpoint("artifacts/model.pth").weights
    assert weights["head.weight"].shape[0] == 3
    assert torch.equal(weights["patch_embed.proj.weight"], start["patch_embed.proj.weight"])
    last = [each["blocks.5.mlp.fc2.weight"] for each in (weights, start)]
    assert 0 < (last[0] - last[1]).norm() < 0.5 * last[1].norm()

    assert cli("export", "--data", "data").status == 0
    verified = cli("verify", "--json").records[0]
    assert verified["passed"] and verified["max_abs_error"] < 1e-4 and verified["first_divergence"] is None
    classifier = fmx.Classifier()
    assert [each.label for each in classifier.predict(map(swatch, COLOURS))] == list(COLOURS)
    assert classifier.preprocessing.mean == (0.5, 0.5, 0.5)


def test_torchvision_networks_and_students(cli, colours):
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "start.pth")
    colour_folders("data", count=16)
    flags = "--data", "data", "--arch", "torchvision:squeezenet1_1", "--pretrained", "start.pth", "--size", 32
    assert cli("distill", *flags, "-m", colours, "--epochs", 1).status == 0
    card = fmx.Classifier("artifacts/student.onnx").card
    assert (card.labels, card.source.architecture) == (COLOURS, "torchvision:squeezenet1_1")
    assert card.preprocessing.mean == (0.485, 0.456, 0.406)


def test_the_default_follows_the_pictures():
    photos = open_dataset(colour_folders("data"), "train")
    chosen = [
        settings.settled(fmx.TrainSettings(**given), pictures).arch
        for pictures, given in ((photos, {}), (sample(), {}), (photos, {"width": 0.5}))
    ]
    assert chosen == [settings.PHOTO_NETWORK, "googlenet", "googlenet"]


def test_refusals_give_the_cure(cli, start, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route to the hub")

    cli("train", "--data", "data", "--arch", "timm:test_vit", "--width", 2).assert_fails("drop --width")
    cli("train", "--data", "data", "--arch", "vit").assert_fails("timm:NAME")
    cli("train", "--data", "data", "--pretrained", "start.pth", "-o", "start.pth").assert_fails("also an input")
    monkeypatch.setattr(timm, "create_model", offline)
    cli("train", "--data", "data").assert_fails("--pretrained FILE", "--arch resnet")
    assert not Path("artifacts/model.pth").exists()


def test_a_rare_class_is_shown_as_often_as_a_common_one():
    pictures = sample()
    pictures = pictures.select(
        np.concatenate([np.flatnonzero(pictures.targets == n)[:c] for n, c in ((0, 15), (1, 3))])
    )
    trainer = Trainer.__new__(Trainer)
    trainer._data, trainer._seed, trainer._draws = pictures, 0, expected_draws(pictures.targets)
    shown = np.concatenate([trainer._order(epoch) for epoch in range(40)])
    assert np.mean(pictures.targets[shown]) == pytest.approx(0.5, abs=0.02) and set(shown) == set(range(18))


def test_a_collage_is_mostly_its_own_photo():
    photos, recipe = open_dataset(colour_folders("data", count=1), "train"), Preprocessing(channels=3, size=(12, 12))
    own, unerased = photos.tensor(recipe).argmax(1), Stage(erase=False)
    shares = np.array([(collaged(photos, recipe, unerased, seed).argmax(1) == own).mean((1, 2)) for seed in range(30)])
    assert shares.min() >= 0.5 and 0.7 < shares.mean() < 0.85
