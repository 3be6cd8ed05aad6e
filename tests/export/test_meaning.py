"""What a model's scores and inputs mean is recorded at export, and never guessed afterwards."""

import collections
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fmx
from tests import shapes
from tests.helpers import COLOURS, save_idx, swatch

UNIT = {"size": 4, "mean": 0, "std": 1, "channels": 3}


def colour_network(*ending, rows=(0, 1, 2)):
    """Each logit is +4 where its colour is lit, and -4 where it is dark."""
    layer = nn.Linear(3, len(rows))
    layer.weight.data, layer.bias.data = 8 * torch.eye(3)[list(rows)], torch.full((len(rows),), -4.0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer, *ending)


def confidences(path, colour):
    return {each.label: each.confidence for each in fmx.Classifier(path).predict(swatch(colour))[0].top}


LIT, DARK = 1 / (1 + np.exp(-4)), 1 / (1 + np.exp(4))


@pytest.mark.parametrize(("ending", "task"), [((nn.Sigmoid(),), "single-label"), ((), "multi-label")])
def test_independent_scores_get_no_softmax(ending, task):
    card = fmx.export_model(colour_network(*ending), "m.onnx", preprocessing=UNIT, labels=COLOURS, task=task).card
    assert (card.task, card.activation) == (task, "sigmoid" if ending else "none")
    assert confidences("m.onnx", "yellow") == pytest.approx({"red": LIT, "green": LIT, "blue": DARK}, abs=1e-5)


@pytest.mark.parametrize("ending", [(), (nn.Sigmoid(),), (nn.Flatten(0),)])
def test_one_score_is_two_classes_also_once_optimized(ending):
    fmx.export_model(colour_network(*ending, rows=[0]), "m.onnx", preprocessing=UNIT, labels=["other", "red"])
    for number in range(40):
        swatch(*(("red", f"data/red/{number}.png") if number % 2 else ("blue", f"data/other/{number}.png")))
    for path in ("m.onnx", fmx.optimize("m.onnx", "data").path):
        assert confidences(path, "red") == pytest.approx({"red": LIT, "other": DARK}, abs=1e-5)
        assert fmx.evaluate("data", path).top1 == 1


TAGGED = {"yellow": "red green", "blue": "blue", "black": "", "white": "red green blue"}


@pytest.mark.parametrize("form", ["spaces", "bars", "columns", "rows"])
def test_tags_through_infer_eval_and_optimize(cli, form):
    fmx.export_model(colour_network(), "m.onnx", preprocessing=UNIT, labels=COLOURS, task="multi-label")
    lines = ["file,red,green,blue" if form == "columns" else "file,tags"]
    for number, (colour, tags) in enumerate([*TAGGED.items()] * 10):
        swatch("red" if number == 0 else colour, f"data/{number}.png")
        cells = {
            "spaces": [tags],
            "bars": [tags.replace(" ", "|")],
            "columns": [",".join(str(int(each in tags)) for each in COLOURS)],
            "rows": tags.split() or [""],
        }
        lines += [f"{number}.png,{cell}" for cell in cells[form]]
    Path("data/labels.csv").write_text("\n".join(lines))
    assert cli("infer", "data/4.png", "-m", "m.onnx", "--json", "--csv", "o.csv").records[0]["tags"] == ["red", "green"]
    assert next(csv.DictReader(Path("o.csv").read_text().splitlines()))["tags"] == "red|green"
    for path in ("m.onnx", fmx.optimize("m.onnx", "data").path):
        result = fmx.evaluate("data", path)
        assert result.top1 == 39 / 40 and [each.recall for each in result.per_class] == [1, 19 / 20, 1]
    assert "Every tag right 97.50%" in cli("eval", "--data", "data", "-m", "m.onnx", "--html", "r.html").out


Pair = collections.namedtuple("Pair", "features logits")


@pytest.mark.parametrize(
    "wrap", [lambda f, z: {"features": f, "logits": z}, lambda f, z: (f, z), lambda f, z: [z, f, None], Pair]
)
def test_the_logits_are_taken_from_among_other_outputs(wrap):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = colour_network()

        def forward(self, x):
            return wrap(x.flatten(1), self.body(x))

    fmx.export_model(Network(), "m.onnx", preprocessing=UNIT)
    assert [each.index for each in fmx.Classifier("m.onnx").predict([swatch(c) for c in COLOURS])] == [0, 1, 2]


def test_channel_order_and_a_size_that_is_not_square(cli):
    torch.save(colour_network(), "whole.pth")
    flags = "--trust-pickle", "--size", "4x6", "--mean", 0, "--std", 1, "--order", "bgr", "-o", "m.onnx"
    assert cli("export", "whole.pth", *flags, "--mean", "0,0,0").status == 0
    classifier = fmx.Classifier("m.onnx")
    assert classifier.preprocessing.shape == (3, 4, 6) and classifier.predict(swatch("blue"))[0].index == 0


@pytest.mark.parametrize(
    ("change", "cure"),
    [({"mean": (0,), "std": (1,)}, "--mean .* --std"), ({"size": (96, 96)}, "--size (28|32)")],
)
def test_labelled_pictures_name_a_better_recipe(shapes_model, change, cure):
    save_idx("data", *shapes.draw(300, 0))
    recipe = {"size": 32, "mean": 0.4, "std": 0.2} | change
    with pytest.raises(fmx.FmxError, match=f"does not fit these weights.* with {cure}"):
        fmx.export_model(shapes_model[0], "m.onnx", preprocessing=recipe, data="data")
    assert not Path("m.onnx").exists()


def save_folders(names):
    for number, (picture, label) in enumerate(zip(*shapes.draw(200, 0), strict=True)):
        Path("data", names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(f"data/{names[label]}/{number}.png")


def test_folders_give_their_names_in_imagefolders_order(shapes_model):
    save_folders(["0", "1", "10", "2"])
    result = fmx.export_model(shapes_model[0], "m.onnx", preprocessing=shapes.RECIPE, data="data")
    low, high = result.parity.accuracy_interval
    assert result.card.labels == ("0", "1", "10", "2") and 0.8 < low < result.parity.accuracy < high
    assert fmx.evaluate("data", "m.onnx").top1 == result.parity.accuracy


def test_a_class_order_that_does_not_fit_is_refused_with_the_one_that_does(shapes_model):
    save_folders(shapes.NAMES)
    with pytest.raises(fmx.FmxError, match=r"assumed order .* 'disc', 'ring', 'bar', 'cross'; pass that with --labels"):
        fmx.export_model(shapes_model[0], "m.onnx", preprocessing=shapes.RECIPE, data="data")


def test_a_model_seen_to_do_no_better_than_chance_is_never_written(cli, monkeypatch):
    from fmx.models.googlenet import GoogLeNet

    monkeypatch.setattr("fmx.export.mismatches._SIDES", (28, 32))  # the larger ones take most of the time
    torch.manual_seed(0)
    torch.save(GoogLeNet(width=0.25).state_dict(), "untrained.pth")
    result = cli("export", "untrained.pth", "--size", 28, "-o", "m.onnx")
    result.assert_fails("no better than chance", "--labels", "--mean")
    assert "--size" not in result.err.splitlines()[-1] and not Path("m.onnx").exists()


@pytest.mark.parametrize("size", [7, (5, 12), 4, 1])
def test_adaptive_max_pooling_to_any_size(size):
    network = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveMaxPool2d(size))
    assert fmx.export_model(network, "m.onnx", input_shape=(1, 1, 12, 12)).parity.max_abs_error < 1e-6
