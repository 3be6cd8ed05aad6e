"""Ending a search: confirm, build the choice, measure that very file, and say what more could be had."""

import dataclasses
import math
from pathlib import Path

from msgspec.structs import replace

from fmx.core.errors import FmxError
from fmx.core.machine import describe_machine
from fmx.core.progress import log
from fmx.graph.graphs import deserialize
from fmx.graph.packing import pack
from fmx.optimizer.budget import images_to_confirm
from fmx.optimizer.candidates import Candidate
from fmx.optimizer.confirmation import MORE_PICTURES, Climb, climb
from fmx.optimizer.results import Judged, Optimization
from fmx.optimizer.techniques import two_stages
from fmx.optimizer.techniques.precision.int8 import with_signed_activations
from fmx.optimizer.workbench import WORTHWHILE, Workbench
from fmx.runtime.model_file import ModelFile

_LEEWAY = 1.2  # for times that differ from one search to the next
_CHANCE_CHANGES = 0.5  # percent of the answers, by which a built file may differ from its plan


def conclude(candidates: list[Candidate], bench: Workbench, path: Path) -> tuple[Optimization, ModelFile]:
    trials, splits = bench.trials, bench.trials.splits
    outcome = climb(candidates, bench)
    plan = outcome.chosen
    if bench.max_latency and not bench.keeps_bound(plan):
        raise FmxError(
            f"nothing within {bench.budget:g} points answers in {bench.max_latency:g} ms, and {plan.name} takes "
            f"{trials.slowest_ms(plan):.2f} ms; raise --max-latency or --max-drop"
        )
    final = two_stages.built(bench, plan) if plan.stages else plan
    written = _for_arm(final) if bench.card.target == "arm" else final
    confirmed = dataclasses.replace(trials.loss(written, "confirmation", plan), forecast=outcome.losses[plan].forecast)
    if abs(confirmed.changed - outcome.losses[plan].changed) > max(_CHANCE_CHANGES, 100 / confirmed.images):
        raise FmxError("the finished file does not answer as its parts do; pass --one-stage or another --target")
    if plan is not candidates[0] and confirmed.charge > bench.budget:  # joined, its stages can round differently
        return conclude([each for each in candidates if each is not plan], bench, path)
    advice = _advice(candidates, outcome, bench)
    if plan.stages:
        trials.time_finished(final, plan)
    if plan is candidates[0]:
        log.warning(
            f"nothing else is confirmed within {bench.budget:g} points on {confirmed.images} pictures; keeping FP32"
        )
    elif hit := trials.reference("confirmation").hardest_hit_class(trials.logits(written, "confirmation")):
        log.warning(f"{bench.card.labels[hit[0]]!r} bears most of the loss: {hit[1]:.1f} points of its own")

    def judged(each: Candidate) -> Judged:
        loss = confirmed if each is plan else outcome.losses.get(each)
        return Judged(
            name=each.name,
            ms=trials.ms(final if each is plan else each) if trials.is_target else None,
            slowest_ms=trials.slowest_ms(each) if trials.is_target else None,
            choice=trials.loss(each, "choice"),
            expected_drop=trials.risk(each),
            confirmation=loss,
            charge=None if loss is None else 0.0 if each.departure == "none" else loss.charge,
            verdict=outcome.verdicts.get(each, ""),
        )

    # Of the many plans, the chosen one and those that failed tell the story.
    shown = [each for each in candidates if not each.stages or each in (plan, *outcome.failed)]
    rows = {each: judged(each) for each in (trials.original, *shown)}
    test = trials.loss(written, "test") if splits.test else None
    record = {
        "max_drop": bench.budget,
        "confirmation_images": confirmed.images,
        "confirmed_on": "held-out pictures" if splits.is_held_out else "training pictures",
        "top1_before": confirmed.original_top1,
        "top1_after": confirmed.top1,
        "changed_answers": confirmed.changed,
        "loss_interval": confirmed.interval,
        "charged": rows[plan].charge,
        "test": test and {"images": test.images, "top1_before": test.original_top1, "top1_after": test.top1},
        "ms_before": rows[trials.original].ms,
        "ms_after": rows[plan].ms,
        "slowest_ms": rows[plan].slowest_ms,
        "device": trials.device,
        "threads": trials.threads,
        "machine": describe_machine(),
    }
    assert final.file.card is not None
    result = Optimization(
        path=path,
        card=replace(final.file.card, measured=bench.card.measured | {"optimize": record}),
        max_drop=bench.budget,
        candidates=list(rows.values()),
        chosen=rows[plan],
        choice_origin=splits.choice.origin,
        confirmation_origin=splits.confirmation.origin,
        is_held_out=splits.is_held_out,
        test=test,
        test_origin=splits.test.origin if splits.test else None,
        advice=advice,
    )
    return result, written.file


def _for_arm(final: Candidate) -> Candidate:
    """On x86, candidates are timed with the unsigned activations that it is fast on."""
    file = final.file
    assert file.card is not None
    signed = with_signed_activations(deserialize(file.content))
    return Candidate(final.name, pack(signed, file.card, file.path), final.departure)


def _advice(candidates: list[Candidate], outcome: Climb, bench: Workbench) -> list[str]:
    trials, images = bench.trials, len(bench.trials.splits.confirmation)
    advice = []
    if bench.budget and images < images_to_confirm(bench.budget):
        advice.append(
            f"Confirming {bench.budget:g} points takes about {images_to_confirm(bench.budget)} pictures, not {images}."
        )
    offers = {
        f"--max-drop {2 * bench.budget:g}": outcome.with_twice_the_budget,
        f"{MORE_PICTURES} times the pictures to confirm on": outcome.with_more_pictures,
    }
    for offer, candidate in offers.items() if trials.is_target and outcome.losses.keys() - candidates[:1] else ():
        gain = trials.ms(outcome.chosen) / trials.ms(candidate)
        advice.append(
            f"With {offer}, these candidates would be {f'{gain - 1:.0%}' if gain > WORTHWHILE else 'no'} faster."
        )
    singles = [] if bench.one_stage or not trials.is_target else [each for each in candidates if not each.stages]
    if plan := two_stages.quickest_of_all(bench, singles, math.inf):
        slowest, gain = trials.slowest_ms(plan), trials.ms(outcome.chosen) / trials.ms(plan)
        if slowest > bench.latency_bound and gain > WORTHWHILE:
            advice.insert(0, f"With --max-latency {_LEEWAY * slowest:.2f}, two stages could be {gain - 1:.0%} faster.")
    if not bench.minutes and bench.prune and (riskier := _fastest_cut(candidates, bench)):
        ms = trials.ms(riskier)
        advice.append(
            f"--minutes trains a cut-down network to change fewer answers; the fastest here takes {ms:.2f} ms."
        )
    return advice


def _fastest_cut(candidates: list[Candidate], bench: Workbench) -> Candidate | None:
    cut = [each for each in candidates if each.departure == "fitted" and not each.stages]
    return min(cut, key=bench.trials.ms, default=None)
