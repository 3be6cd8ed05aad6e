"""Whole folders: fmx beside a torchvision DataLoader that feeds ONNX Runtime, and beside the bare model."""

from functools import partial

import numpy as np
import onnxruntime as ort
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import fmx
from benchmarks.engines import Fmx, through, timed_pictures
from benchmarks.flowers import fast_resnet
from fmx.core.machine import usable_cpus
from fmx.data.data_folders import open_dataset
from fmx.runtime.model_file import EDGE_MODEL
from fmx.runtime.timing import take_turns

BARE_BATCH = 64


def small_pngs(settings, count):
    folder = settings.work / f"pngs-{count}"
    if not folder.exists():
        test = open_dataset(settings.data, "test")
        for number in range(count):
            path = folder / f"{test.targets[number % len(test)]}/{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            if number < len(test):
                Image.fromarray(test.picture(number)).save(path)
            else:
                path.hardlink_to(path.with_stem(str(number % len(test))))
    return folder


def large_jpegs(settings, count):
    """Garments on white with sensor-like noise, so that each file has the 2 to 3 MB of a phone's."""
    folder = settings.work / f"jpegs-{count}"
    if not folder.exists():
        (folder / "all").mkdir(parents=True)
        test, noise = (
            open_dataset(settings.data, "test"),
            np.random.default_rng(0).integers(0, 14, (3000, 4000, 3), "u1"),
        )
        for number in range(count):
            path = folder / f"all/{number}.jpg"
            if number >= 10:
                path.hardlink_to(folder / f"all/{number % 10}.jpg")
                continue
            photo = Image.new("RGB", (4000, 3000), (240,) * 3)
            photo.paste(Image.fromarray(240 - test.picture(number).clip(0, 240)).resize((2400, 2400)), (800, 300))
            Image.fromarray(np.asarray(photo) + noise).save(path, quality=90)
    return folder


def grey(path):
    return Image.open(path).convert("L")


def photo_steps(recipe):
    resize = transforms.Resize(recipe.uncropped_size[0], transforms.InterpolationMode(recipe.filter))
    return [
        resize,
        transforms.CenterCrop(recipe.size),
        transforms.ToTensor(),
        transforms.Normalize(recipe.mean, recipe.std),
    ]


def data_loader(folder, model, recipe, workers, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning would starve the workers
    session = ort.InferenceSession(model, options)
    if recipe.channels == 1:
        steps = transforms.Compose([transforms.Resize(recipe.size), transforms.ToTensor()])
        pictures = datasets.ImageFolder(folder, steps, loader=grey)
    else:
        pictures = datasets.ImageFolder(folder, transforms.Compose(photo_steps(recipe)))
    for batch, _ in DataLoader(pictures, batch_size=min(32, len(pictures) // 20), num_workers=workers):
        session.run(["logits"], {"input": batch.numpy()})


def with_fmx(folder, model):
    for _ in fmx.Classifier(model).stream(fmx.find_images([folder])):
        pass


def run(settings):
    flowers = settings.flowers / "test"
    cases = (
        ("10,000 28x28 PNGs", small_pngs(settings, 10_000), 10_000, "edge", EDGE_MODEL),
        (
            "The flowers' test split",
            flowers,
            len(list(fmx.find_images(flowers))),
            "optimized ResNet-18",
            fast_resnet(settings),
        ),
        ("200 12-megapixel JPEGs", large_jpegs(settings, 200), 200, "edge", EDGE_MODEL),
    )
    rows = []
    for title, folder, count, name, model in cases:
        engine = Fmx(model)
        recipe = engine.file.card.preprocessing
        peer = partial(data_loader, folder, model, recipe, usable_cpus(), usable_cpus())
        pictures = timed_pictures(settings.flowers if folder == flowers else settings.data, recipe)
        ways = [partial(through, way, pictures, BARE_BATCH) for way in engine.ways(pictures[:BARE_BATCH].shape)]
        timings = take_turns({"fmx": partial(with_fmx, folder, model), "peer": peer, **dict(enumerate(ways))}, 1)
        rates = {key: 1000 * count / timings[key].typical_ms for key in ("fmx", "peer")}
        best_bare = 1000 * len(pictures) / min(timings[number].typical_ms for number in range(len(ways)))
        rows.append(
            {
                "Folder": title,
                "Model": name,
                "fmx, images/s": f"{rates['fmx']:,.0f}",
                "Against the DataLoader": f"{rates['fmx'] / rates['peer']:.2f}x",
                "Of the bare model's rate": f"{rates['fmx'] / best_bare:.0%}",
            }
        )
    return rows
