"""Let each technique propose candidates, time them, confirm the fastest on fresh pictures, and write it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec import structs

from fmx.core.card import Precision, Target, Task
from fmx.core.errors import FmxError
from fmx.core.files import StrPath, claim, write_atomically
from fmx.core.machine import is_arm, release_memory, usable_cpus
from fmx.core.progress import log, progress_bar, silenced
from fmx.data.datasets import Dataset
from fmx.data.labels import Labels
from fmx.data.recipes import Recipe
from fmx.graph import graphs
from fmx.graph.layer_table import total_flops
from fmx.graph.packing import pack
from fmx.optimizer.budget import one_picture
from fmx.optimizer.candidates import Candidate, Draft
from fmx.optimizer.conclusion import conclude
from fmx.optimizer.pictures import gather_pictures
from fmx.optimizer.results import Optimization
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.techniques import (
    attention,
    blocks,
    early_exit,
    gpu_precision,
    hard_swish,
    late_layers,
    quantization,
    resolution,
    training,
    two_stages,
)
from fmx.optimizer.techniques.pruning import strengths, trimming
from fmx.optimizer.trials import Trials
from fmx.optimizer.workbench import Proposals, Technique, Workbench
from fmx.runtime.classifier import Classifier
from fmx.runtime.describing import described
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import GPU_DEVICES, DeviceError
from fmx.runtime.model_file import DEFAULT_MODEL, ModelFile


def _time_together(bench: Workbench, draft: Draft) -> Proposals:
    """Each candidate was timed as it came, and the choice should rest on times from one run."""
    if bench.trials.is_target:
        bench.trials.time_afresh([bench.trials.original, *draft.earlier])
    yield from ()
    return draft


_ON_A_CPU = (
    attention.lean_attention,
    quantization.int8,
    quantization.merged_branches,
    late_layers.int8,
    hard_swish.harden,
    blocks.drop_steady_gates,
    attention.merged_tokens,
    resolution.smaller_sizes,
    early_exit.end_early,
    blocks.drop_blocks,
    strengths.prune,
    training.train,
    _time_together,
    trimming.make_room,
    two_stages.plans,
    early_exit.answer_midway,
)

# In order. Each builds on the draft that the one before it settled on.
TECHNIQUES: dict[Target, tuple[Technique, ...]] = {
    "cpu": _ON_A_CPU,
    "openvino": _ON_A_CPU,
    "arm": _ON_A_CPU,
    "cuda": (gpu_precision.fp16, _time_together),
    "tensorrt": (gpu_precision.fp16, gpu_precision.symmetric_int8, _time_together),
}

_USUAL_CANDIDATES, _HEAVY_BYTES = 10, 10_000_000
_CONVERSION_TOLERANCE = 2e-3  # of the largest output; a file may round its input or output to float16


def optimize(
    model: StrPath = DEFAULT_MODEL,
    data: StrPath | Dataset | None = None,
    output: StrPath | None = None,
    *,
    max_drop: float = 0.5,
    minutes: float | None = None,
    confirm_data: StrPath | Dataset | None = None,
    max_latency: float | None = None,
    one_stage: bool = False,
    target: Target = "cpu",
    precision: Precision | None = None,
    prune: bool = True,
    threads: int | None = None,
    labels: Labels | None = None,
    preprocessing: Recipe | None = None,
    task: Task | None = None,
) -> Optimization:
    """Write the fastest model that loses at most `max_drop` points of top-1, by default to NAME.fast.onnx."""
    _check_options(max_drop, target, precision)
    file = described(ModelFile.read(model), labels, preprocessing, task)
    path = Path(output or file.path.with_suffix(".fast.onnx"))
    with claim(path, inputs=[file.path, labels if isinstance(labels, str | Path) else None]):
        device, is_target = _device_for(file, target)
        if max_latency is not None and not (is_target and max_latency > 0):
            raise FmxError(f"--max-latency must be above 0, and needs a machine that can run {target}")
        graph, card = standardised(file)
        if minutes is not None:
            _check_training(graph, minutes, prune and target not in GPU_DEVICES)
        with silenced():
            original = Classifier(file, "cpu", threads)
        splits = gather_pictures(data, confirm_data, original, total_flops(graph), max_drop)
        del original  # its session holds the weights twice over
        counts = map(len, (splits.calibration, splits.choice, splits.confirmation))
        log.info("pictures: {} to calibrate, {} to choose, {} to confirm".format(*counts))
        trials = Trials(Candidate("original", file, "none"), splits, device, is_target, threads or usable_cpus())
        card = structs.replace(card, target=target)
        bench = Workbench(card, trials, max_drop, precision, prune, one_stage or not prune, max_latency, minutes)
        plain = bench.candidate("FP32", graph, "fp32", ["plain-branches"], "none")
        _check_conversion(plain, trials)

        candidates = [plain]
        with progress_bar("Optimizing", _USUAL_CANDIDATES + 3) as advance:
            for candidate in _proposals(bench, Draft(graph, plain), candidates):
                candidates.append(candidate)
                if len(file.content) > _HEAVY_BYTES and not candidate.stages:
                    release_memory()  # a graph is a cycle, so the weights of discarded ones would pile up
                advance(len(candidates) <= _USUAL_CANDIDATES)
            result, chosen = conclude(candidates, bench, path)
            advance(_USUAL_CANDIDATES + 3)
        write_atomically(path, pack(graphs.deserialize(chosen.content), result.card, path).content)
    return result


def _proposals(bench: Workbench, draft: Draft, so_far: list[Candidate]) -> Iterator[Candidate]:
    if one_picture(len(bench.trials.splits.confirmation)) >= bench.budget:
        return  # nothing could be confirmed
    for technique in TECHNIQUES[bench.card.target]:
        draft = yield from technique(bench, replace(draft, earlier=tuple(so_far)))


def _check_options(max_drop: float, target: Target, precision: Precision | None) -> None:
    if not 0 <= max_drop <= 100:
        raise FmxError(f"the budget must be from 0 to 100 points, not {max_drop}")
    if target not in TECHNIQUES:
        raise FmxError(f"unknown target {target!r}; choose {', '.join(TECHNIQUES)}")
    if precision not in {"cuda": (None, "fp16"), "tensorrt": (None, "fp16", "int8")}.get(target, (None,)):
        raise FmxError(f"the precision can be chosen only for --target tensorrt, not {target}")


def _check_training(graph: ir.Model, minutes: float, cuts_down: bool) -> None:
    from fmx.graph.trainable import check_trainable  # it loads PyTorch

    if not minutes > 0:
        raise FmxError(f"--minutes must be above 0, not {minutes}")
    if not cuts_down:
        raise FmxError("--minutes trains a network that was cut down, which --no-prune and the GPU targets rule out")
    check_trainable(graph)


def _device_for(file: ModelFile, target: Target) -> tuple[str, bool]:
    if target == "arm":
        if not is_arm():
            log.warning("this is no Arm processor, so its own times stand in for the target's")
        target = "cpu"
    try:
        log.info(f"model {file.path} on {open_session(file, target).provider}")
    except DeviceError as error:
        if target not in GPU_DEVICES:
            raise
        log.warning(f"accuracy is checked on the CPU, and speed is not measured, as fmx {error}")
        return "cpu", False
    return target, True


def _check_conversion(plain: Candidate, trials: Trials) -> None:
    """Every candidate starts from this rewritten graph, so it must compute what the user's file does."""
    file, few = trials.original.file, trials.splits.choice.select(slice(7))
    expected = trials.run(file, few, "cpu")
    if not np.isfinite(expected).all():
        raise FmxError(f"{file.path} gives NaN or infinite scores; its weights are broken")
    try:
        difference = np.abs(trials.run(plain.file, few, "cpu", batch=len(few)) - expected).max()
        problem = "" if difference <= _CONVERSION_TOLERANCE * np.abs(expected).max() else f"differs by {difference:.2g}"
    except (FmxError, ValueError) as error:
        problem = f"fails ({error})"
    if problem:
        cure = "with a dynamic batch" if file.fixed_batch else f"with opset {graphs.OPSET}"
        raise FmxError(f"{file.path} cannot be optimized: converted, it {problem}; export it again {cure}")
