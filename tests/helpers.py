"""Small models, pictures and data sets that tests make for themselves."""

import csv
import io
import json
import struct
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fmx.core.card import Card, Preprocessing
from fmx.data.data_folders import SAMPLE, open_dataset
from fmx.graph import graphs
from fmx.graph.packing import pack
from fmx.graph.probe import Probe
from fmx.runtime.stages import SECOND_STAGE

ROOT = Path(__file__).parent.parent
FMX = [sys.executable, "-m", "fmx"]
COLOURS = ("red", "green", "blue")
SMALL_RECIPE = Preprocessing(channels=1, size=(28, 28), garment=True)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_fails(self, *words, status=1):
        """The command must end in one line that has all the words, and no traceback."""
        assert self.status == status, self
        assert "Traceback" not in self.err
        last = self.err.splitlines()[-1]
        assert last.startswith("error: ") and all(word in last for word in words), last


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def sample():
    return open_dataset(SAMPLE, "train")


def graph(signature, body, seed=0, **constants):
    """Parse an ONNX text graph. A constant given as a tuple is a shape, filled with seeded random weights."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {signature} {{ {body} }}')
    rng = np.random.default_rng(seed)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = (rng.normal(size=value) * (2 / np.prod(value[1:])) ** 0.5).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    for node in proto.graph.node:
        node.name = f"{node.output[0]}.layer"
    return graphs.tidy(ir.from_proto(proto))


def run(model, batch):
    return list(Probe(model, list(model.graph.outputs))(batch).values())


def operators(model):
    return [node.op_type for node in model.graph]


def colour_graph(batch="N", gain=10):
    return graph(
        f"(float[{batch},3,8,8] input) => (float[{batch},3] logits)",
        "c = Conv(input, w) p = GlobalAveragePool(c) logits = Flatten(p)",
        w=gain * np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1),
    )


def save_colour_model(path, labels=COLOURS, gain=10, **card):
    card = Card(labels=labels, preprocessing=Preprocessing(channels=3, size=(8, 8)), **card)
    Path(path).write_bytes(pack(colour_graph(gain=gain), card, path).content)
    return Path(path)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def swatch(colour, path=None):
    """A file's bytes depend on its path, so that no two count as copies of one picture."""
    note = PngInfo()
    note.add_text("path", ascii(str(path)))
    content = encoded(Image.new("RGB", (12, 12), colour), pnginfo=note)
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)
    return content


def colour_folders(root, names=COLOURS, count=2):
    for name, colour in zip(names, COLOURS, strict=True):
        for number in range(count):
            swatch(colour, Path(root) / name / f"{number}.png")
    return root


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


def save_idx(folder, images, labels=None, split="train"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
    if labels is not None:
        (Path(folder) / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return folder


def noisy_sample(copies, seed=0):
    """Return the sample's images that many times over, each dimmed and speckled anew, with their labels."""
    data, rng = sample(), np.random.default_rng(seed)
    images = np.tile(data.pictures.read(0, len(data)), (copies, 1, 1))
    images = images * rng.uniform(0.8, 1, (len(images), 1, 1)) + rng.uniform(0, 20, images.shape)
    return images.clip(0, 255).astype(np.uint8), np.tile(data.targets, copies)


def fitted_small_network():
    import torch
    from torch import nn

    from fmx.models.googlenet import Inception
    from fmx.models.resnet import ResidualBlock

    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 48, 5, 2, 2), nn.BatchNorm2d(48), nn.ReLU(),
        Inception(48, (32, 48, 64, 16, 16, 16)), nn.MaxPool2d(3, 2, 1), ResidualBlock(128),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10),
    )  # fmt: skip
    images, labels = (torch.from_numpy(each) for each in noisy_sample(1))
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for step in range(70):
        rows = torch.randint(len(images), (32,))
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 70)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[rows, None] / 255), labels[rows]).backward()
        optimizer.step()
    return network.eval()


def arithmetic(file, int8_cost=0.4):
    """Stands in for time, since a test must not depend on the clock."""
    card, weight = file.card, 1 if file.card.precision == "fp32" else int8_cost
    share = card.second_stage.share if card.second_stage else 0
    return (
        0.01
        + weight * sum(each.flops * (share if each.name.startswith(SECOND_STAGE) else 1) for each in file.layers) / 1e6
    )
