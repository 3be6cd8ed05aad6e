"""Choosing among the candidates, on pictures that none of them has met.

Trying candidates until one passes would pile up lucky passes. So their order is fixed beforehand, from the safest to
the fastest, and the first that fails ends the climb.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

from fmx.optimizer.budget import Loss
from fmx.optimizer.candidates import Candidate
from fmx.optimizer.workbench import Workbench

_EQUALLY_FAST = 1.02
MORE_PICTURES = 4  # times as many, in the advice


@dataclass(frozen=True)
class Climb:
    chosen: Candidate
    stopped_at: Candidate  # the first that failed, or else the chosen one
    losses: dict[Candidate, Loss]  # of those that were tried
    verdicts: dict[Candidate, str]
    with_twice_the_budget: Candidate
    with_more_pictures: Candidate


def climb(candidates: list[Candidate], bench: Workbench) -> Climb:
    """The first candidate is the original, rewritten, which is the choice if no other passes."""
    trials, plain = bench.trials, candidates[0]
    ladder, verdicts = _ladder(candidates, bench) if trials.is_target else (candidates[1:], {})
    losses = dict[Candidate, Loss]()

    def objection(rung: Candidate, budget: float, times: int = 1) -> str | None:
        # A lucky sample must not admit what the forecast rules out.
        if reason := _forecast_objection(forecast := trials.risk(rung), budget):
            return reason
        losses[rung] = replace(trials.loss(rung, "confirmation"), forecast=forecast)
        charge = losses[rung].on_more(times).charge
        return f"charged {charge:.2f} points" if charge > budget else None

    def highest(budget: float, times: int = 1) -> Candidate:
        return [plain, *takewhile(lambda rung: not objection(rung, budget, times), ladder)][-1]

    chosen = highest(bench.budget)
    if chosen is plain:
        losses[plain] = trials.loss(plain, "confirmation")
    stopped_at, *beyond = (ladder[ladder.index(chosen) + 1 :] if chosen in ladder else ladder) or [chosen]
    verdicts |= dict.fromkeys([plain, *ladder], "within the budget") | dict.fromkeys(
        beyond, "riskier than one that failed"
    )
    verdicts[chosen] = "chosen"
    if stopped_at is not chosen:
        verdicts[stopped_at] = str(objection(stopped_at, bench.budget))
    return Climb(chosen, stopped_at, losses, verdicts, highest(2 * bench.budget), highest(bench.budget, MORE_PICTURES))


def _forecast_objection(forecast: float, budget: float) -> str | None:
    return f"forecast to lose {forecast:.2f} points" if forecast > budget else None


def _ladder(candidates: list[Candidate], bench: Workbench) -> tuple[list[Candidate], dict[Candidate, str]]:
    """Return the candidates that are faster than every safer one, and why each of the others is out."""
    trials, ladder, verdicts = bench.trials, list[Candidate](), {}
    record = min(trials.ms(trials.original), trials.ms(candidates[0]))
    # Two stages are never safer than their second alone, even where the forecasts tie.
    for each in sorted(candidates[1:], key=lambda each: (trials.risk(each), bool(each.stages), trials.ms(each))):
        if not bench.keeps_bound(each):
            verdicts[each] = "no faster" if bench.max_latency is None else "past --max-latency"
        elif trials.ms(each) * _EQUALLY_FAST > record:
            verdicts[each] = _forecast_objection(trials.risk(each), bench.budget) or "a safer one is as fast"
        else:
            ladder.append(each)
            record = trials.ms(each)
    return ladder, verdicts
