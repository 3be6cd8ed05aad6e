"""timm's pretrained models through `fmx optimize --target openvino`, beside OpenVINO's default and NNCF INT8."""

from benchmarks import subjects
from benchmarks.engines import (
    CALIBRATION_IMAGES,
    TIMED_IMAGES,
    Fmx,
    OpenVino,
    answers,
    calibration_pictures,
    mean_milliseconds,
)
from fmx.data.data_folders import open_dataset
from fmx.runtime.model_file import ModelFile

NAMES = ("resnet18.a1_in1k", "resnet50.a1_in1k", "inception_v3.tv_in1k", "mobilenetv3_small_100.lamb_in1k")


def run(settings):
    return [compare(name, settings) for name in NAMES]


def compare(name, settings):
    model = subjects.pretrained(settings, name)
    card, fast = ModelFile.read(model).card, Fmx(subjects.optimized(model, settings.photos, "openvino"), "openvino")
    engines = {"fmx": fast, "NNCF": OpenVino(model, calibration_pictures(settings.photos, model))}
    timed = engines | {"default": OpenVino(model)}
    # A first stage treats the photos that it was fitted on unlike others, so those are not timed either.
    unseen = open_dataset(settings.photos, "train").matched_to(card).shuffled().select(slice(CALIBRATION_IMAGES, None))
    pictures = dict.fromkeys(timed, unseen.select(slice(TIMED_IMAGES)).tensor(card.preprocessing))
    row = {"Model": model.stem, "fmx chose": fast.file.card.precision.upper()}
    for size in (1, 16):
        ms = mean_milliseconds(timed, pictures, size)
        row[f"Speed, batch {size}"] = f"{min(ms['NNCF'], ms['default']) / ms['fmx']:.2f}x"
    given = {
        key: answers(each, unseen, card.preprocessing, settings.work)
        for key, each in {"FP32": Fmx(model), **engines}.items()
    }
    row |= {f"Top-1, {key}": f"{(each == unseen.targets).mean():.1%}" for key, each in given.items()}
    return row | {f"Changed, {key}": f"{(given[key] != given['FP32']).mean():.1%}" for key in engines}
