"""One picture, as a whole process: `fmx infer` beside a PyTorch script."""

import compileall
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks import subjects
from benchmarks.processes import seconds_and_megabytes
from fmx.data.data_folders import SAMPLE_PICTURE
from fmx.models.architectures import ModelSpec, load_model
from fmx.runtime.model_file import EDGE_MODEL
from fmx.runtime.timing import take_turns


def run(settings):
    compileall.compile_dir(EDGE_MODEL.parents[2], quiet=1)  # as pip does on install
    model, weights = subjects.googlenet(settings), settings.work / "weights.pth"
    torch.save(load_model(settings.checkpoint, ModelSpec())[0].state_dict(), weights)
    files = {"FP32": model, "optimized": subjects.optimized(model, settings.data), "edge model": EDGE_MODEL}
    commands = {
        "PyTorch script": [sys.executable, Path(__file__).parent / "peers/pytorch_infer.py", weights, SAMPLE_PICTURE]
    }
    commands |= {
        f"`fmx infer`, {name}": [*subjects.FMX, "infer", SAMPLE_PICTURE, "-m", path] for name, path in files.items()
    }
    launch = partial(subprocess.run, check=True, capture_output=True)
    timings = take_turns({name: partial(launch, command) for name, command in commands.items()}, 1)
    return [
        {
            "Command": name,
            "Seconds": f"{timing.p50_ms / 1000:.2f}",
            "Speed": f"{timings['PyTorch script'].p50_ms / timing.p50_ms:.1f}x",
            "Peak MB": seconds_and_megabytes(commands[name])[1],
        }
        for name, timing in timings.items()
    ]
