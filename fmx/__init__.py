"""fmx turns a PyTorch image classifier into one verified, fast ONNX file, and runs it without PyTorch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# These libraries read their switches when they are first imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")

if TYPE_CHECKING:
    from fmx.export.distillation import distill as distill
    from fmx.export.exporter import export_checkpoint as export_checkpoint
    from fmx.export.exporter import export_model as export_model
    from fmx.export.exporter import verify as verify
    from fmx.export.layer_table import inspect as inspect
    from fmx.export.search.run import optimize as optimize
    from fmx.models.architectures import ModelSpec as ModelSpec
    from fmx.models.training.run import TrainSettings as TrainSettings
    from fmx.models.training.run import train as train
    from fmx.runtime.card import Preprocessing as Preprocessing
    from fmx.runtime.classifier import Classifier as Classifier
    from fmx.runtime.errors import FmxError as FmxError
    from fmx.runtime.evaluation import evaluate as evaluate
    from fmx.runtime.folders import find_images as find_images
    from fmx.runtime.profiler.run import profile as profile
    from fmx.runtime.profiler.tuner import tune as tune
    from fmx.runtime.server.run import serve as serve

# Imported on first use, since each needs its own extra and some take seconds.
_HOMES = {
    "Classifier": "runtime.classifier",
    "FmxError": "runtime.errors",
    "ModelSpec": "models.architectures",
    "Preprocessing": "runtime.card",
    "TrainSettings": "models.training.run",
    "distill": "export.distillation",
    "evaluate": "runtime.evaluation",
    "export_checkpoint": "export.exporter",
    "export_model": "export.exporter",
    "find_images": "runtime.folders",
    "inspect": "export.layer_table",
    "optimize": "export.search.run",
    "profile": "runtime.profiler.run",
    "serve": "runtime.server.run",
    "train": "models.training.run",
    "tune": "runtime.profiler.tuner",
    "verify": "export.exporter",
}


def __getattr__(name: str) -> object:
    from fmx.runtime.extras import explain_missing_extra

    if name not in _HOMES:
        raise AttributeError(f"module 'fmx' has no attribute {name!r}")
    with explain_missing_extra():
        return getattr(import_module(f"fmx.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
