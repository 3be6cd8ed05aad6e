"""The headline: networks that were fine-tuned on photos, through `fmx optimize`, beside OpenVINO at its best."""

import json

import numpy as np
from PIL import Image, ImageOps

from benchmarks import subjects
from benchmarks.engines import Fmx, OpenVino, calibration_pictures, mean_milliseconds, timed_pictures
from benchmarks.processes import seconds_and_megabytes
from fmx.data.data_folders import open_dataset
from fmx.runtime.model_file import ModelFile

TRAINED = "--minutes 10 --max-drop 1"
# By default, none.
OPTIONS = {
    "resnet18": ["", TRAINED],
    "resnet50": ["", TRAINED],
    "mobilenetv3_large_100": ["", "--target openvino", TRAINED],
    "vit_tiny_patch16_224": ["", TRAINED],
}


def export(checkpoint, settings):
    arguments = "export", checkpoint, "--arch", f"timm:{checkpoint.stem}", "--data", settings.flowers
    return subjects.built(settings.work / f"flowers-{checkpoint.stem.partition('.')[0]}.onnx", *arguments)


def checkpoints(settings):
    return {each.stem.partition(".")[0]: each for each in sorted(settings.fine_tuned.glob("*.safetensors"))}


def exports(settings):
    for name, checkpoint in checkpoints(settings).items():
        yield name, export(checkpoint, settings)


def fast_resnet(settings):
    return optimized(export(checkpoints(settings)["resnet18"], settings), "", settings.flowers)[0]


def full_hd(settings, count):
    """Yield test photos, enlarged, with a sensor's grain."""
    photos, rng = open_dataset(settings.flowers, "test").shuffled(), np.random.default_rng(0)
    for number in range(count):
        photo = ImageOps.fit(Image.open(photos.picture(number)), (1920, 1080))
        yield (np.asarray(photo) + rng.normal(0, 3, (1080, 1920, 1))).clip(0, 255).astype(np.uint8)


def run(settings):
    return [
        {"Model": name, "Options": options, **compare(model, options, settings)}
        for name, model in exports(settings)
        for options in OPTIONS.get(name, [""])
    ]


def optimized(model, options, data):
    """Return the file, and the seconds and megabytes that its search took."""
    path = model.with_suffix(f".{options.split()[1] if options else 'cpu'}.onnx")
    cost = path.with_suffix(".json")
    if not cost.exists():
        command = [*subjects.FMX, "optimize", "-m", model, "--data", data, *options.split(), "-o", path]
        with path.with_suffix(".log").open("w") as log:
            cost.write_text(json.dumps(seconds_and_megabytes(command, log)))
    return path, *json.loads(cost.read_text())


def compare(model, options, settings):
    path, seconds, megabytes = optimized(model, options, settings.flowers)
    card = ModelFile.read(path).card
    pictures = timed_pictures(settings.flowers, card.preprocessing)
    peers = {"INT8": OpenVino(model, calibration_pictures(settings.flowers, model)), "default": OpenVino(model)}
    engines = {"fmx": Fmx(path, card.target), **peers}
    single, batched = (
        mean_milliseconds(timed, dict.fromkeys(timed, pictures), size)
        for timed, size in ((engines | {"slowest": Fmx(path, card.target, slowest=True)}, 1), (engines, 16))
    )
    best, test = min(peers, key=single.get), card.measured["optimize"]["test"]
    return {
        "OpenVINO's best": f"{single[best]:.2f} ms, {best}",
        "Speed, batch 1": f"{single[best] / single['fmx']:.2f}x",
        "Speed, batch 16": f"{min(map(batched.get, peers)) / batched['fmx']:.2f}x",
        "Slowest picture": f"{single[best] / single['slowest']:.2f}x",
        "Top-1": f"{test['top1_before']:.1f}% to {test['top1_after']:.1f}%",
        "Search": f"{seconds / 60:.1f} min, {megabytes / 1000:.1f} GB",
    }
