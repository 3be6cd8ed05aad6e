"""Let each technique propose candidates, time them, confirm the fastest on fresh pictures, and write it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fmx.core.card import Card, Precision, Target, Task
from fmx.core.errors import FmxError
from fmx.core.files import StrPath, claim, write_atomically
from fmx.core.machine import describe_machine, usable_cpus
from fmx.core.progress import log, progress_bar, silenced
from fmx.data.data_folders import SAMPLE, open_dataset
from fmx.data.datasets import Dataset
from fmx.data.labels import Labels
from fmx.data.recipes import Recipe
from fmx.graph import graphs
from fmx.graph.layer_table import total_flops
from fmx.graph.packing import pack
from fmx.optimizer.candidates import Candidate, Draft
from fmx.optimizer.confirmation import Judged, judge
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.techniques import gpu_precision, quantization
from fmx.optimizer.techniques.pruning.strengths import prune
from fmx.optimizer.trials import Trials, split_images
from fmx.optimizer.workbench import Technique, Workbench
from fmx.runtime.classifier import Classifier
from fmx.runtime.describing import described
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import DeviceError
from fmx.runtime.model_file import DEFAULT_MODEL, ModelFile

# In order. Each builds on the draft that the one before it settled on.
TECHNIQUES: dict[Target, tuple[Technique, ...]] = {
    "cpu": (quantization.int8, quantization.merged_branches, prune),
    "cuda": (gpu_precision.fp16,),
    "tensorrt": (gpu_precision.fp16, gpu_precision.symmetric_int8),
}

_USUAL_CANDIDATES = 8
_CONVERSION_TOLERANCE = 2e-3  # of the largest output; a file may round its input or output to float16


@dataclass(frozen=True)
class Optimization:
    path: Path
    card: Card
    max_drop: float
    candidates: list[Judged]  # the original first
    chosen: Judged

    def speedup(self, candidate: Judged) -> float | None:
        original_ms = self.candidates[0].ms
        return original_ms / candidate.ms if original_ms and candidate.ms else None


def optimize(
    model: StrPath = DEFAULT_MODEL,
    data: StrPath | Dataset | None = None,
    output: StrPath | None = None,
    *,
    max_drop: float = 0.5,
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
        graph, card = standardised(file)
        splits = split_images(_pictures(data, file), total_flops(graph))
        trials = Trials(
            Candidate("original", file, "none"), splits, *_device_for(file, target), threads or usable_cpus()
        )
        counts = map(len, (splits.calibration, splits.choice, splits.confirmation))
        log.info("pictures: {} to calibrate, {} to choose, {} to confirm".format(*counts))
        bench = Workbench(replace(card, target=target), trials, max_drop, precision, prune)
        plain = bench.candidate("FP32, fused activations", graph, "fp32", ["plain-branches"], "none")
        _check_conversion(plain, trials)

        candidates = [plain]
        with progress_bar("Optimizing", _USUAL_CANDIDATES + 3) as advance:
            for candidate in _proposals(bench, Draft(graph, plain)):
                candidates.append(candidate)
                advance(len(candidates) <= _USUAL_CANDIDATES)
            judged, chosen = judge(candidates, bench)
            advance(_USUAL_CANDIDATES + 3)

        assert chosen.file.card is not None
        record = _record(judged[0], chosen, bench)
        final_card = replace(chosen.file.card, measured=card.measured | {"optimize": record})
        write_atomically(path, pack(graphs.deserialize(chosen.file.content), final_card, path).content)
    return Optimization(path, final_card, max_drop, judged, chosen)


def _proposals(bench: Workbench, draft: Draft) -> Iterator[Candidate]:
    for technique in TECHNIQUES[bench.card.target]:
        draft = yield from technique(bench, draft)


def _check_options(max_drop: float, target: Target, precision: Precision | None) -> None:
    if not 0 <= max_drop <= 100:
        raise FmxError(f"the budget must be from 0 to 100 points, not {max_drop}")
    if target not in TECHNIQUES:
        raise FmxError(f"unknown target {target!r}; choose {', '.join(TECHNIQUES)}")
    if precision not in {"cuda": (None, "fp16"), "tensorrt": (None, "fp16", "int8")}.get(target, (None,)):
        raise FmxError(f"the precision can be chosen only for --target tensorrt, not {target}")


def _pictures(data: StrPath | Dataset | None, file: ModelFile) -> Dataset:
    with silenced():
        original = Classifier(file, "cpu")
    if data is None:
        if not original.preprocessing.garment:
            raise FmxError("optimize needs pictures like those that the model will see; pass --data")
        log.warning("no --data, so using the small bundled Fashion-MNIST sample")
    dataset = (
        data if isinstance(data, Dataset) else open_dataset(data or SAMPLE, "train", original.scoring.is_multi_label)
    )
    if dataset.targets is None:
        log.info("the pictures have no labels, so the budget limits disagreement with the original")
    return dataset.matched_to(original.card, original.answers)


def _device_for(file: ModelFile, target: Target) -> tuple[str, bool]:
    try:
        log.info(f"model {file.path} on {open_session(file, target).provider}")
    except DeviceError as error:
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


def _record(original: Judged, chosen: Judged, bench: Workbench) -> dict[str, object]:
    loss = chosen.confirmation
    assert loss is not None
    return {
        "max_drop": bench.budget,
        "confirmation_images": loss.images,
        "top1_before": loss.original_top1,
        "top1_after": loss.top1,
        "changed_answers": loss.changed,
        "charged": chosen.charged,
        "ms_before": original.ms,
        "ms_after": chosen.ms,
        "device": bench.trials.device,
        "threads": bench.trials.threads,
        "machine": describe_machine(),
    }
