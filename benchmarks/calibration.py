"""What `fmx calibrate` buys and costs, on test photos and on pictures of other things."""

import numpy as np

import fmx
from benchmarks.engines import Fmx, mean_milliseconds, timed_pictures
from benchmarks.flowers import exports, fast_resnet


def run(settings):
    models = {**dict(exports(settings)), "resnet18, optimized": fast_resnet(settings)}
    default = settings.work / "trained.onnx"  # from `fmx train` and `fmx export`, if it was put there
    models |= {"`fmx train`'s default": default} if default.exists() else {}
    return [{"Model": name, **measure(model, settings)} for name, model in models.items()]


def measure(model, settings):
    result, rng = fmx.calibrate(model, settings.flowers), np.random.default_rng(0)
    classifier = fmx.Classifier(result.path)
    sizes = [(224, 224), (480, 640), (1080, 1920), (64, 64)]
    noise = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes * 5]
    blanks = [np.full((480, 640, 3), colour, np.uint8) for colour in [0, 128, 255, *rng.integers(256, size=(17, 3))]]

    def marked(pictures):
        return f"{np.mean([each.unknown for each in classifier.predict(pictures)]):.0%}"

    engines = {"before": Fmx(model), "after": Fmx(result.path)}
    pictures = timed_pictures(settings.flowers, classifier.preprocessing)[:48]
    times = mean_milliseconds(engines, dict.fromkeys(engines, pictures), 1)
    return {
        "Calibration error": f"{result.test.error_before:.1%} to {result.test.error_after:.1%}",
        "Own photos kept": f"{result.test.kept:.1%}",
        "Other photos marked": marked(list(fmx.find_images(settings.photos))[1::2]),  # the rest tuned the method
        "Noise and blanks marked": marked(noise + blanks),
        "Time": f"{times['after'] / times['before'] - 1:+.0%}",
    }
