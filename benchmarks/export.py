"""How long `fmx export` takes, and what each set of passes does to CPU speed."""

import time
from functools import partial

from benchmarks import subjects
from fmx.graph import graphs
from fmx.graph.simplification import PASSES, run_passes
from fmx.models.architectures import ModelSpec, load_model
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.timing import take_turns


def run(settings):
    scratch = settings.work / "timed.onnx"
    scratch.unlink(missing_ok=True)
    started = time.perf_counter()
    subjects.built(scratch, "export", *filter(None, [settings.checkpoint]))
    seconds = time.perf_counter() - started

    module, card, *_ = load_model(settings.checkpoint, ModelSpec())
    stock = subjects.stock(module, card.preprocessing.shape, settings.work / "stock.onnx").read_bytes()
    merged = graphs.deserialize(stock)
    run_passes(merged, PASSES["cuda"])
    contents = {"Stock": stock, "`fmx export`": scratch.read_bytes(), "`--target cuda`": graphs.serialize(merged)}
    sessions = {name: open_session(ModelFile.from_bytes(content, name), "cpu") for name, content in contents.items()}
    timings = take_turns({name: partial(each.run, random_batch(each.model, 1)) for name, each in sessions.items()}, 4)
    return [
        {
            "Graph": name,
            "Nodes": len(graphs.deserialize(content).graph),
            "CPU speed": f"{timings['Stock'].p50_ms / timings[name].p50_ms:.3f}x",
            "Whole command": f"{seconds:.1f} s" if name == "`fmx export`" else "",
        }
        for name, content in contents.items()
    ]
