"""A task with as many independent pictures as a test needs: four faint shapes, in noise that leaves some doubtful."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from fmx.core.card import Preprocessing, SecondStage
from fmx.data.preprocess import to_tensor
from fmx.graph.packing import pack
from fmx.graph.shrinking import shrunk
from fmx.graph.staging import staged
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.techniques.precision.calibration import observe
from fmx.optimizer.techniques.precision.int8 import quantize, with_signed_activations
from fmx.runtime.model_file import ModelFile
from fmx.runtime.scoring import Scoring

NAMES = ("disc", "ring", "bar", "cross")
SIDE = 32
RECIPE = Preprocessing(channels=1, size=(SIDE, SIDE), mean=(0.4,), std=(0.2,))


def draw(count, seed):
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(len(NAMES), size=count), rng.uniform(6, 10, (count, 1, 1))
    rows, columns = (np.abs(axis - rng.uniform(12, 20, (count, 1, 1))) for axis in np.mgrid[:SIDE, :SIDE])
    distance, across, down = np.hypot(rows, columns), (rows < 2) & (columns < radius), (columns < 2) & (rows < radius)
    masks = np.stack([distance < radius, np.abs(distance - radius) < 1.5, across, across | down])
    pictures = 90 + rng.uniform(15, 90, (count, 1, 1)) * masks[labels, np.arange(count)]
    return (pictures + rng.normal(0, 25, pictures.shape)).clip(0, 255).astype(np.uint8), labels


def trained_network():
    torch.manual_seed(0)
    layers = []
    for before, after, stride in ((1, 32, 2), (32, 48, 1), (48, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(NAMES)))
    optimizer = torch.optim.Adam(network.parameters())
    for step in range(200):
        pictures, labels = map(torch.from_numpy, draw(32, 1000 + step))
        optimizer.param_groups[0]["lr"] = 6e-3 * (1 - step / 200)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network((pictures[:, None] / 255 - 0.4) / 0.2), labels).backward()
        optimizer.step()
    return network.eval()


def in_each_form(path, folder):
    """Return files by kind. They are made without a search, which would choose by the clock."""
    model, card = standardised(ModelFile.read(path))

    def int8(graph, target="cpu"):
        return quantize(graph, observe(graph, [to_tensor(draw(64, 99)[0], RECIPE)], 1), "min-max", target=target)

    low = replace(card, precision="int8")
    both = replace(low, second_stage=SecondStage(margin=1.5, share=0.3), approximate=True)
    forms = {
        "fp32": (model, card),
        "int8": (int8(model), low),
        "arm": (with_signed_activations(int8(model, "arm")), replace(low, target="arm")),
        "two stages": (staged(int8(shrunk(model, (28, 28))), int8(model), 1.5, Scoring()), both),
        "whole batch": (staged(shrunk(model, (28, 28)), model, 1.5, Scoring(), whole_batch=True), both),
    }
    for name, (graph, its_card) in forms.items():
        (folder / f"{name}.onnx").write_bytes(pack(graph, its_card, name).content)
    return {name: folder / f"{name}.onnx" for name in forms}
