import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import fmx
from fmx.data.data_folders import SAMPLE
from fmx.data.labels import FASHION_MNIST
from fmx.data.validation import split_validation
from fmx.models.architectures import load_model
from fmx.models.checkpoints import read_checkpoint
from fmx.models.googlenet import GoogLeNet
from fmx.models.resnet import ResNet
from fmx.training import fitting
from fmx.training.batch_norm import add_batch_norm, fold_batch_norm
from fmx.training.growth import embed
from fmx.training.schedule import GROWING, Schedule
from fmx.training.trainer import Trainer
from tests.helpers import COLOURS, colour_folders, sample, save_idx, swatch

QUICK = fmx.TrainSettings(arch="resnet", width=0.25, size=12, epochs=2, device="cpu")


def test_folding_batch_norm_gives_the_tutorials_keys_and_the_same_logits():
    network, x = GoogLeNet(width=0.25), torch.rand(4, 1, 32, 32)
    add_batch_norm(network)
    network(x)
    plain = GoogLeNet(width=0.25)
    plain.load_state_dict(fold_batch_norm(network).state_dict())
    assert torch.allclose(plain(x), network.eval()(x), atol=1e-5)


@pytest.mark.parametrize("architecture", [GoogLeNet, ResNet])
def test_a_widened_network_gives_the_same_logits_and_its_new_channels_are_alive(architecture):
    narrow, wide, x = architecture(width=0.25), architecture(width=0.75), torch.rand(4, 1, 32, 32)
    add_batch_norm(narrow)
    add_batch_norm(wide)
    narrow(x)
    embed(narrow, wide)
    assert torch.allclose(wide.eval()(x), narrow.eval()(x), rtol=1e-4, atol=1e-6)
    assert torch.allclose(wide.train()(x), narrow.train()(x), atol=1e-4)
    assert all(each.flatten(1).norm(dim=1).min() > 0 for each in wide.parameters() if each.ndim == 4)


def test_a_trained_checkpoint_exports_with_no_flags_and_has_learned(cli):
    colour_folders("data", count=24)
    Path("data/red/cut.png").write_bytes(swatch("red")[:40])
    trained = cli("train", "--data", "data", "--arch", "resnet", "--width", 0.25, "--size", 8, "--epochs", 12, "--json")
    assert trained.records[0]["validation_top1"] == 1
    assert Image.open("artifacts/resnet.curves.png").width > 500
    assert cli("export", "artifacts/resnet.pth").status == 0
    assert [each.label for each in fmx.Classifier().predict(map(swatch, COLOURS))] == list(COLOURS)


@pytest.mark.parametrize(("settings", "last_step"), [(QUICK, 15), (replace(QUICK, width=1, grow=True, epochs=5), 45)])
def test_a_resumed_run_equals_an_unbroken_one(monkeypatch, settings, last_step):
    fmx.train(SAMPLE, "unbroken.pth", settings)
    step = Trainer._step

    def die_midway(trainer):
        if trainer.position.step == last_step:
            raise KeyboardInterrupt
        step(trainer)

    Path("broken.pth").write_bytes(b"earlier")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_step", die_midway)
        fmx.train(SAMPLE, "broken.pth", settings)
    assert Path("broken.pth").read_bytes() == b"earlier"
    assert load_model("broken.pth.resume", fmx.ModelSpec()).card.labels == FASHION_MNIST
    with pytest.raises(fmx.FmxError, match="other settings"):
        fmx.train(SAMPLE, "broken.pth", fmx.TrainSettings(arch="resnet", seed=1))
    fmx.train(SAMPLE, "broken.pth", settings)
    expected, actual = read_checkpoint("unbroken.pth"), read_checkpoint("broken.pth")
    assert all(torch.equal(expected.weights[key], value) for key, value in actual.weights.items())
    assert actual.card.labels == FASHION_MNIST and actual.card.preprocessing.garment
    assert not Path("broken.pth.resume").exists()


def test_the_time_budget_ends_a_run_at_full_size():
    result = fmx.train(SAMPLE, "short.safetensors", fmx.TrainSettings(width=0.1, size=112, epochs=1000, minutes=1e-4))
    assert result.history[-1].epoch < 1 and result.history[-1].size == 112


def test_the_schedule_spends_the_planned_images():
    schedule, progress, images = Schedule(10_000, GROWING), 0.0, 0
    while progress < 1:
        stage = schedule.stages[schedule.stage_index(progress)]
        progress, images = progress + schedule.progress_per_image(stage), images + 1
    assert images == pytest.approx(10_000, abs=40)


def test_offline_says_how_to_supply_the_data(cli, monkeypatch):
    def offline(*_, **__):
        raise RuntimeError("Error downloading")

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", offline)
    cli("train").assert_fails("--data", "dataset-fashion-mnist")


def test_validation_pictures_are_never_trained_on():
    training, validation = split_validation(sample(), seed=3)
    assert sorted([*training.rows, *validation.rows]) == list(range(200)) and len(validation) == 20


def test_distill_learns_from_the_teacher_alone(cli, small):
    save_idx("unlabelled", sample().pictures.read(0, 200))
    arguments = "--data", "unlabelled", "-m", small[1].path, "--epochs", 8, "--max-drop", 10, "--json"
    report = cli("distill", *arguments, "--arch", "resnet", "--width", 0.25, "--size", 28).records[0]
    assert report["student"]["agreement"] > 0.3 and report["student"]["top1"] is None
    assert fmx.Classifier(report["model"]).labels == FASHION_MNIST


def test_a_run_does_not_resume_on_other_pictures(monkeypatch):
    colour_folders("first", count=4), colour_folders("second", count=4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "draw_curves", lambda *_: signal.default_int_handler(0, None))
        fmx.train("first", "m.pth", QUICK)
    with pytest.raises(fmx.FmxError, match="other settings or data"):
        fmx.train("second", "m.pth", QUICK)
