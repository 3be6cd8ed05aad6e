"""fmx turns a PyTorch image classifier into one verified, fast ONNX file, and runs it without PyTorch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# These libraries read their switches when they are first imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")

if TYPE_CHECKING:
    from fmx.calibrator.calibration import calibrate as calibrate
    from fmx.core.card import Preprocessing as Preprocessing
    from fmx.core.errors import FmxError as FmxError
    from fmx.data.folders import find_images as find_images
    from fmx.export.exporter import export_checkpoint as export_checkpoint
    from fmx.export.exporter import export_model as export_model
    from fmx.export.exporter import verify as verify
    from fmx.export.packaging.packager import package as package
    from fmx.graph.inspection import inspect as inspect
    from fmx.models.architectures import ModelSpec as ModelSpec
    from fmx.optimizer.distillation import distill as distill
    from fmx.optimizer.search import optimize as optimize
    from fmx.profiler.measurement import profile as profile
    from fmx.profiler.tuner import tune as tune
    from fmx.runtime.classifier import Classifier as Classifier
    from fmx.runtime.evaluation import compare as compare
    from fmx.runtime.evaluation import evaluate as evaluate
    from fmx.runtime.explanation import explain as explain
    from fmx.runtime.video_stream import infer_video as infer_video
    from fmx.server.listener import serve as serve
    from fmx.training.fitting import train as train
    from fmx.training.settings import TrainSettings as TrainSettings

# Imported on first use, since each needs its own extra and some take seconds.
_HOMES = {
    "Classifier": "runtime.classifier",
    "FmxError": "core.errors",
    "ModelSpec": "models.architectures",
    "Preprocessing": "core.card",
    "TrainSettings": "training.settings",
    "calibrate": "calibrator.calibration",
    "compare": "runtime.evaluation",
    "distill": "optimizer.distillation",
    "evaluate": "runtime.evaluation",
    "explain": "runtime.explanation",
    "export_checkpoint": "export.exporter",
    "export_model": "export.exporter",
    "find_images": "data.folders",
    "infer_video": "runtime.video_stream",
    "inspect": "graph.inspection",
    "optimize": "optimizer.search",
    "package": "export.packaging.packager",
    "profile": "profiler.measurement",
    "serve": "server.listener",
    "train": "training.fitting",
    "tune": "profiler.tuner",
    "verify": "export.exporter",
}


def __getattr__(name: str) -> object:
    from fmx.core.extras import explain_missing_extra

    if name not in _HOMES:
        raise AttributeError(f"module 'fmx' has no attribute {name!r}")
    with explain_missing_extra():
        return getattr(import_module(f"fmx.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
