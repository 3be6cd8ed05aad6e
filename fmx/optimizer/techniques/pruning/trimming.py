"""Two stages must fit in the original's time. Where INT8 gains little, the second has to be trimmed for that."""

import math

import numpy as np

from fmx.graph.passes.runner import Decline
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.pruning.strengths import Strengths, is_worth_trying, speedup_for
from fmx.optimizer.techniques.two_stages import TRIMMING_SPEEDUP, quickest_of_all, roomy_bound
from fmx.optimizer.workbench import WORTHWHILE, Proposals, Workbench

_REACH = 1.3  # times the bound: pairs that take longer are past helping
_REPAYS_SEARCH = 1.15  # trimming a large network takes minutes
_MOST_RISK, _TRIES = 0.4, 3  # the first is a share of the budget
_FIRST_TRIES = np.linspace(1.05, TRIMMING_SPEEDUP, 16).tolist()
_TIMING_SECONDS = 1.5  # the room is a small difference between times


def make_room(bench: Workbench, draft: Draft) -> Proposals:
    """Trim the full-size network until the most promising first stage fits before it, or it has no more to spare."""
    trials, whole = bench.trials, draft.uncut
    if bench.one_stage or whole is None:
        return draft
    hopeful = quickest_of_all(bench, draft.earlier, _REACH * roomy_bound(bench))
    if not (hopeful and hopeful.stages) or _REPAYS_SEARCH * trials.ms(hopeful) > _quickest_that_fits(bench, draft):
        return draft
    room = roomy_bound(bench) - trials.ms(hopeful.stages.first)
    if not 0 < room < trials.ms(whole.candidate):
        return draft
    try:
        strengths = Strengths(bench, whole, slightly=True)
    except Decline:
        return draft
    spent = trials.risk(whole.candidate)
    most_risk = _MOST_RISK * bench.budget - spent
    risks: dict[float, float] = {}  # what trimming adds, by speedup
    affordable = max(
        (each for each in _FIRST_TRIES if strengths.foreseen_risk(each) <= most_risk), default=_FIRST_TRIES[0]
    )
    speedup = min(WORTHWHILE * trials.ms(whole.candidate) / room, affordable, strengths.greatest)
    for _ in range(_TRIES):
        if not (is_worth_trying(speedup, risks) and strengths.is_new(speedup)):
            break
        yield (trimmed := strengths.pruned(speedup))
        trials.retime([trimmed], _TIMING_SECONDS, beside=trials.original)
        risks[speedup] = trials.risk(trimmed) - spent
        if trials.ms(trimmed) <= room and risks[speedup] <= most_risk:
            break
        needed = WORTHWHILE * speedup * trials.ms(trimmed) / room
        speedup = min(needed, speedup_for(most_risk, risks), strengths.greatest)
    return draft


def _quickest_that_fits(bench: Workbench, draft: Draft) -> float:
    alone = filter(bench.would_do, draft.earlier)
    ways = filter(None, [*alone, quickest_of_all(bench, draft.earlier, roomy_bound(bench))])
    return min(map(bench.trials.ms, ways), default=math.inf)
