"""Choosing among the candidates, on pictures that none of them has met.

Trying candidates until one passes would pile up lucky passes. So their order is fixed beforehand, from the safest to
the fastest, and the first that fails ends the climb. Only pairs without the stage that may have been at fault
then go on: those with another first stage than a pair that failed, and those with a safer second.

A rounding that was forecast far inside the budget fails by the luck of a few toss-ups, which another does not share.
So other such roundings go on too, with their pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fmx.optimizer.budget import Loss
from fmx.optimizer.candidates import Candidate
from fmx.optimizer.workbench import Workbench

_EQUALLY_FAST = 1.02
_LEAST_PAIRS_GAIN = 1.1  # over its second stage; less could be noise, and costs the slowest picture more
_FAR_INSIDE = 0.5  # of the budget
MORE_PICTURES = 4  # times as many, in the advice


@dataclass(frozen=True)
class Climb:
    chosen: Candidate
    failed: list[Candidate]
    losses: dict[Candidate, Loss]  # of those that were tried
    verdicts: dict[Candidate, str]
    with_twice_the_budget: Candidate
    with_more_pictures: Candidate


class _Ascent(NamedTuple):
    chosen: Candidate
    failed: list[Candidate]
    verdicts: dict[Candidate, str]


def climb(candidates: list[Candidate], bench: Workbench) -> Climb:
    """The first candidate is the original, rewritten, which is the choice if no other passes."""
    trials, plain, losses = bench.trials, candidates[0], dict[Candidate, Loss]()

    def objection(budget: float, times: int, rung: Candidate) -> str | None:
        # A lucky sample must not admit what the forecast rules out.
        if reason := _forecast_objection(trials.risk(rung), budget):
            return reason
        losses[rung] = bench.confirmation(rung)
        charge = losses[rung].on_more(times).charge
        return f"charged {charge:.2f} points" if charge > budget else None

    def highest(budget: float, times: int = 1) -> _Ascent:
        return _ascend(candidates, bench, partial(objection, budget, times))

    chosen, failed, verdicts = highest(bench.budget)
    if chosen is plain:
        losses[plain] = trials.loss(plain, "confirmation")
    offers = highest(2 * bench.budget).chosen, highest(bench.budget, MORE_PICTURES).chosen
    return Climb(chosen, failed, losses, verdicts, *offers)


def _ascend(candidates: list[Candidate], bench: Workbench, objection: Callable[[Candidate], str | None]) -> _Ascent:
    trials, (chosen, *remaining) = bench.trials, candidates
    failed, verdicts = [], {chosen: "within the budget"}
    while remaining:
        ladder, reasons = _ladder(remaining, chosen, bench) if trials.is_target else (remaining, {})
        verdicts |= reasons | dict.fromkeys(ladder, "riskier than one that failed")
        for rung in ladder:
            if reason := objection(rung):
                break
            chosen, verdicts[rung] = rung, "within the budget"
        else:
            break
        failed.append(rung)
        verdicts[rung] = reason
        remaining = [each for each in remaining if _escapes_the_fault(each, rung, bench)]
    return _Ascent(chosen, failed, verdicts | {chosen: "chosen"})


def _escapes_the_fault(other: Candidate, failed: Candidate, bench: Workbench) -> bool:
    last, suspect, risk = other.last_stage, failed.last_stage, bench.trials.risk
    if last is not failed and all(_is_near_rounding(each, bench) for each in (failed, last)):
        return True
    if other.stages is None:
        return False
    if failed.stages and other.stages.first is not failed.stages.first:
        return True
    return last is not suspect and risk(last) <= risk(suspect)


def _is_near_rounding(candidate: Candidate, bench: Workbench) -> bool:
    return candidate.departure == "rounded" and bench.trials.risk(candidate) <= _FAR_INSIDE * bench.budget


def _forecast_objection(forecast: float, budget: float) -> str | None:
    return f"forecast to lose {forecast:.2f} points" if forecast > budget else None


def _ladder(
    candidates: list[Candidate], reached: Candidate, bench: Workbench
) -> tuple[list[Candidate], dict[Candidate, str]]:
    """Return those that are faster than the one `reached` and every safer one, and why each of the others is out."""
    trials, ladder, verdicts = bench.trials, list[Candidate](), {}
    record = min(trials.ms(trials.original), trials.ms(reached))
    # Two stages are never safer than their second alone, even where the forecasts tie.
    for each in sorted(candidates, key=lambda each: (trials.risk(each), bool(each.stages), trials.ms(each))):
        if not bench.keeps_bound(each):
            verdicts[each] = "no faster" if bench.max_latency is None else "past --max-latency"
        elif trials.ms(each) * _EQUALLY_FAST > record:
            verdicts[each] = _forecast_objection(trials.risk(each), bench.budget) or "a safer one is as fast"
        elif each.stages and trials.ms(each) * _LEAST_PAIRS_GAIN > trials.ms(each.last_stage):
            verdicts[each] = "its second stage is nearly as fast"
        else:
            ladder.append(each)
            record = trials.ms(each)
    return ladder, verdicts
