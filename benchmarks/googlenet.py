"""The headline: a GoogLeNet through fmx, beside OpenVINO + NNCF INT8 and ONNX Runtime's own quantizer."""

from types import SimpleNamespace

from onnxruntime.quantization import quantize_static

from benchmarks import subjects
from benchmarks.engines import Fmx, OpenVino, answers, calibration_pictures, mean_milliseconds, timed_pictures
from fmx.data.data_folders import open_dataset
from fmx.runtime.model_file import ModelFile

PEER, DEFAULTS = "OpenVINO + NNCF INT8", "ONNX Runtime `quantize_static`, defaults"


def default_quantization(model, calibration):
    path, feeds = model.with_suffix(".default-int8.onnx"), iter({"input": batch} for batch in calibration[:32])
    if not path.exists():
        quantize_static(subjects.for_peers(model), path, SimpleNamespace(get_next=lambda: next(feeds, None)))
    return path


def run(settings):
    model = subjects.googlenet(settings)
    defaults = default_quantization(model, calibration_pictures(settings.data, model))
    return against_openvino(model, settings, {DEFAULTS: Fmx(defaults)})


def against_openvino(model, settings, others):
    engines = {
        "`fmx export`, FP32": Fmx(model),
        PEER: OpenVino(model, calibration_pictures(settings.data, model)),
        "`fmx optimize --no-prune`": Fmx(subjects.quantized(model, settings.data)),
        "`fmx optimize`": Fmx(subjects.optimized(model, settings.data)),
        **others,
    }
    original = ModelFile.read(model)
    recipes = {
        name: (original if name in (PEER, DEFAULTS) else engine.file).card.preprocessing
        for name, engine in engines.items()
    }
    pictures = {name: timed_pictures(settings.data, recipe) for name, recipe in recipes.items()}
    single, batched = (mean_milliseconds(engines, pictures, size) for size in (1, 16))
    test = open_dataset(settings.data, "test")
    return [
        {
            "Path": name,
            "ms, batch 1": f"{single[name]:.2f}",
            "Speed, batch 1": f"{single[PEER] / single[name]:.2f}x",
            "Speed, batch 16": f"{batched[PEER] / batched[name]:.2f}x",
            "Top-1": "not measured"
            if name == DEFAULTS
            else f"{(answers(engine, test, recipes[name], settings.work) == test.targets).mean():.2%}",
            "MB": f"{engine.path.stat().st_size / 1e6:.1f}",
        }
        for name, engine in engines.items()
    ]
