"""fmx on CUDA beside a default CUDA session, PyTorch eager and torch.compile. Every path goes from host to host."""

from functools import partial

import onnxruntime as ort
import torch

from benchmarks import subjects
from fmx.models.architectures import ModelSpec, load_model
from fmx.runtime.doctor import diagnose
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.timing import take_turns

PEER = "Default CUDA session, stock export"


def with_torch(network, dtype, batch):
    with torch.inference_mode():
        return network(torch.from_numpy(batch).cuda().to(dtype, memory_format=torch.channels_last)).cpu()


def run(settings):
    model, runners = subjects.googlenet(settings), {}
    for device in (
        each.device for each in diagnose() if each.device == "cuda" or (each.works and each.device != "cpu")
    ):
        arguments = "optimize", "-m", model, "--data", settings.data, "--target", device
        runners[f"fmx, {device}"] = open_session(
            ModelFile.read(subjects.built(model.with_suffix(f".{device}.onnx"), *arguments)), device
        ).run

    module, card, *_ = load_model(settings.checkpoint, ModelSpec())
    stock = subjects.stock(module, card.preprocessing.shape, settings.work / "stock.onnx")
    default = ort.InferenceSession(stock, providers=["CUDAExecutionProvider"])
    assert default.get_providers()[0] == "CUDAExecutionProvider"
    runners[PEER] = lambda batch: default.run(None, {"input": batch})
    torch.backends.cudnn.benchmark = True
    module = module.cuda().to(torch.half, memory_format=torch.channels_last)
    runners["PyTorch eager, FP16"] = partial(with_torch, module, torch.half)
    runners["`torch.compile`, FP16"] = partial(
        with_torch, torch.compile(module, mode="max-autotune", dynamic=False), torch.half
    )

    rows = {name: {"Path": name} for name in runners}
    for size in (1, 256):
        batch = random_batch(ModelFile.read(model), size)
        timings = take_turns({name: partial(runner, batch) for name, runner in runners.items()}, 3)
        for name, timing in timings.items():
            rows[name][f"Batch {size}"] = f"{timing.p50_ms:.2f} ms ({timings[PEER].p50_ms / timing.p50_ms:.2f}x)"
    return list(rows.values())
