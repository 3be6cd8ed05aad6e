"""fmx on a GPU beside a default CUDA session, PyTorch eager and torch.compile. Every path goes from host to host."""

from functools import partial

import onnxruntime as ort
import torch

from benchmarks import flowers, subjects
from fmx.models.architectures import ModelSpec, load_model
from fmx.runtime.doctor import diagnose
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import GPU_DEVICES, random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.timing import take_turns

BATCHES = (1, 64)


def models(settings):
    """Yield each one's name, export, checkpoint and pictures."""
    yield "googlenet", subjects.googlenet(settings), settings.checkpoint, settings.data
    for name, checkpoint in flowers.checkpoints(settings).items() if settings.fine_tuned else ():
        yield name, flowers.export(checkpoint, settings), checkpoint, settings.flowers


def run(settings):
    devices = [each.device for each in diagnose() if each.works and each.device in GPU_DEVICES] or ["cuda"]
    # fmx captures no CUDA graph once PyTorch has used the GPU, so all of its sessions come first.
    ours = {name: {each: warm(model, data, each) for each in devices} for name, model, _, data in models(settings)}
    rows = []
    for name, model, checkpoint, _ in models(settings):
        theirs = peers(model, checkpoint)
        for size in BATCHES:
            batch = random_batch(ModelFile.read(model), size)
            timings = take_turns({key: partial(call, batch) for key, call in (ours[name] | theirs).items()}, 1)
            best = min(timings[key].p50_ms for key in theirs)
            row = {key: f"{timings[key].p50_ms:.2f} ms" for key in theirs}
            row |= {
                f"fmx, {key}": f"{timings[key].p50_ms:.2f} ms, {best / timings[key].p50_ms:.2f}x" for key in devices
            }
            rows.append({"Model": name, "Batch": size, **row})
    return rows


def warm(model, data, device):
    file = ModelFile.read(subjects.optimized(model, data, device))
    session = open_session(file, device)
    for size in BATCHES:
        session.run(random_batch(file, size))
    return session.run


def peers(model, checkpoint):
    module, card, *_ = load_model(checkpoint, ModelSpec(), ModelFile.read(model).card)
    stock = subjects.stock(module, card.preprocessing.shape, model.with_suffix(".stock.onnx"))
    default = ort.InferenceSession(stock, providers=["CUDAExecutionProvider"])
    assert default.get_providers()[0] == "CUDAExecutionProvider"
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()  # it stops compiling after a few modules
    module = module.cuda().to(torch.half, memory_format=torch.channels_last)
    return {
        "Default CUDA session": lambda batch: default.run(None, {"input": batch}),
        "PyTorch, FP16": partial(with_torch, module),
        "`torch.compile`, FP16": partial(with_torch, torch.compile(module, mode="max-autotune", dynamic=False)),
    }


def with_torch(network, batch):
    with torch.inference_mode():
        return network(torch.from_numpy(batch).cuda().to(torch.half, memory_format=torch.channels_last)).cpu()
