"""Propose candidates, time them, confirm the fastest on fresh pictures, and write it."""

import math
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fmx.core.card import Card, Precision, Target
from fmx.core.errors import FmxError
from fmx.core.files import StrPath, check_writable, write_atomically
from fmx.core.machine import describe_machine, usable_cpus
from fmx.core.progress import log, progress_bar
from fmx.data.data_folders import SAMPLE, open_dataset
from fmx.data.datasets import Dataset
from fmx.data.labels import Labels
from fmx.graph import graphs
from fmx.graph.packing import pack
from fmx.optimizer.budget import charge, forecast, hardest_hit_class
from fmx.optimizer.builder import Builder
from fmx.optimizer.proposer import Proposer
from fmx.optimizer.standard_form import standardised
from fmx.optimizer.trials import Candidate, Trials, split_images
from fmx.runtime.card_overrides import Recipe, complete_card
from fmx.runtime.engines.providers import PROVIDERS, DeviceError
from fmx.runtime.engines.session import Session
from fmx.runtime.model_file import DEFAULT_MODEL, ModelFile

_USUAL_CANDIDATES = 8
_WORTHWHILE = 1.02


@dataclass(frozen=True)
class Optimization:
    path: Path
    card: Card
    max_drop: float
    candidates: list[Candidate]  # the original first
    chosen: Candidate

    def speedup(self, candidate: Candidate) -> float | None:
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
) -> Optimization:
    """Write the fastest model that loses at most `max_drop` points of top-1, by default to NAME.fast.onnx."""
    _check_options(max_drop, target, precision)
    file = ModelFile(model)
    card = complete_card(file, labels, preprocessing)
    path = Path(output or file.path.with_suffix(".fast.onnx"))
    check_writable(path, file.path)
    file = standardised(file, card)
    flops = sum(layer.flops for layer in file.layers)
    splits = split_images(_pictures(data, card), flops)
    trials = Trials(file, splits, *_device_for(file, target), threads or usable_cpus())
    log.info(f"model {file.path} on {PROVIDERS[trials.device]}")
    counts = map(len, (splits.calibration, splits.choice, splits.confirmation))
    log.info("pictures: {} to calibrate, {} to choose, {} to confirm".format(*counts))

    candidates = [Candidate("original", file, exact=True)]
    proposer = Proposer(Builder(replace(card, target=target), trials), trials, max_drop)
    with progress_bar("Optimizing", _USUAL_CANDIDATES + 3) as advance:
        trials.score(candidates[0])
        for candidate in proposer.for_cpu(prune) if target == "cpu" else proposer.for_gpu(precision):
            candidates.append(candidate)
            advance(len(candidates) <= _USUAL_CANDIDATES)
        trials.time(candidates, seconds=0.8)
        chosen = _confirm_fastest(candidates, trials, max_drop, card.labels)
        advance(_USUAL_CANDIDATES + 3)

    assert chosen.file.card is not None
    record = _record(candidates[0], chosen, trials, max_drop)
    final_card = replace(chosen.file.card, measured=card.measured | {"optimize": record})
    write_atomically(path, pack(graphs.deserialize(chosen.file.content), final_card, path).content)
    return Optimization(path, final_card, max_drop, candidates, chosen)


def _check_options(max_drop: float, target: Target, precision: Precision | None) -> None:
    if not 0 <= max_drop <= 100:
        raise FmxError(f"the budget must be from 0 to 100 points, not {max_drop}")
    allowed = {"cpu": (None,), "cuda": (None, "fp16"), "tensorrt": (None, "fp16", "int8")}
    if target not in allowed:
        raise FmxError(f"unknown target {target!r}; choose {', '.join(allowed)}")
    if precision not in allowed[target]:
        raise FmxError(f"the precision can be chosen only for --target tensorrt, not {target}")


def _pictures(data: StrPath | Dataset | None, card: Card) -> Dataset:
    if data is None:
        if not (card.preprocessing and card.preprocessing.garment):
            raise FmxError("optimize needs pictures like those that the model will see; pass --data")
        log.warning("no --data, so using the small bundled Fashion-MNIST sample")
    dataset = data if isinstance(data, Dataset) else open_dataset(data or SAMPLE, "train")
    if dataset.targets is None:
        log.info("the pictures have no labels, so the budget limits disagreement with the original")
    return dataset if dataset.classes == card.labels else dataset.matched_to(card)


def _device_for(file: ModelFile, target: Target) -> tuple[str, bool]:
    try:
        Session(file, target)
    except DeviceError as error:
        log.warning(f"accuracy is checked on the CPU, and speed is not measured, as fmx {error}")
        return "cpu", False
    return target, True


def _confirm_fastest(candidates: list[Candidate], trials: Trials, budget: float, labels: tuple[str, ...]) -> Candidate:
    original, images = candidates[0], len(trials.splits.confirmation)
    for candidate in candidates[1:]:
        assert candidate.choice is not None
        # Few choice pictures must not rule out a model that the confirmation could pass.
        slack = 1.3 if candidate.pruned else 2
        if trials.is_target and (candidate.ms or 0) * _WORTHWHILE > (original.ms or 0):
            candidate.verdict = "no faster"
        elif not candidate.exact and forecast(candidate.choice, candidate.pruned, images) > slack * budget:
            candidate.verdict = "loses too much"
    eligible = [each for each in candidates if not each.verdict]
    ranked = _fastest_first(eligible) if trials.is_target else eligible[::-1]

    def passes(candidate: Candidate) -> bool:
        loss = trials.confirm(candidate)
        candidate.verdict = (
            "confirmed" if candidate.exact or charge(loss, candidate.pruned) <= budget else "not confirmed"
        )
        return candidate.verdict == "confirmed"

    chosen = next(filter(passes, ranked))
    chosen.verdict = "chosen"
    if chosen.exact:
        log.warning(f"nothing is both faster and confirmed within {budget:g} points on {images} pictures; keeping FP32")
    elif hit := hardest_hit_class(*trials.outputs(chosen, "confirmation")):
        log.warning(f"{labels[hit[0]]!r} bears most of the loss: {hit[1]:.1f} points of its own")
    return chosen


def _fastest_first(candidates: list[Candidate]) -> list[Candidate]:
    """Of those whose times differ by no more than noise, put the closest to the original first."""
    times = {each: each.ms or math.inf for each in candidates}

    def rank(candidate: Candidate) -> tuple[float, float]:
        assert candidate.choice is not None
        return min(ms for ms in times.values() if ms * _WORTHWHILE >= times[candidate]), candidate.choice.logit_error

    return sorted(candidates, key=rank)


def _record(original: Candidate, chosen: Candidate, trials: Trials, budget: float) -> dict[str, object]:
    loss = chosen.confirmation
    assert loss is not None
    return {
        "max_drop": budget,
        "confirmation_images": loss.images,
        "top1_before": loss.original_top1,
        "top1_after": loss.top1,
        "changed_answers": loss.changed,
        "charged": 0.0 if chosen.exact else charge(loss, chosen.pruned),
        "ms_before": original.ms,
        "ms_after": chosen.ms,
        "device": trials.device,
        "threads": trials.threads,
        "machine": describe_machine(),
    }
