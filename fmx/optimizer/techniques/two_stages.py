"""Two stages in one file: a cheap network answers, and close calls go on to a faithful one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile

import numpy as np
from msgspec import structs

from fmx.core.card import Precision, SecondStage
from fmx.graph.exits import shared_values
from fmx.graph.staging import staged
from fmx.optimizer.candidates import Candidate, Draft, Stages
from fmx.optimizer.workbench import Proposals, Workbench

# The shares of the pictures that go on. Each step costs a few percent of the time.
_SHARES = 0.7 * 0.93 ** np.arange(68)
_ANY_LEAD = 1e30
_OVERRUN_POWER, _JOINING_COST, _TIMING_NOISE = 6, 1.08, 1.05
_JOINED_SECONDS, _MOST_PAIRS = 2.0, 8  # whether a pair keeps the bound can turn on a few percent
_FIRST_STAGES = 2  # the best are often forecast alike, and one sure mistake can fail either
# About how much of a first stage's time is left by pruning, and by all that follows the choice of its size.
AFTER_PRUNING, AFTER_EVERY_CUT = 0.65, 0.45
TRIMMING_SPEEDUP = 1.2  # about what a fine-tuned network can spare, as a second stage
_TRIMMED_TO = 0.8  # of the latency bound; with more room, a tinier first stage costs less of the budget


def plans(bench: Workbench, draft: Draft) -> Proposals:
    """Propose the most promising first stages, at every margin, and the best one also before its safest second stage.

    Times apart only roughly tell the time joined. So pairs are timed in turn, until enough keep the latency bound.
    """
    trials, singles = bench.trials, draft.earlier
    if bench.one_stage:
        return draft
    hopeful = sorted(_hopeful_plans(bench, singles, _TIMING_NOISE * bench.latency_bound), key=trials.ms)
    pairs = [(plan.stages.first, plan.stages.second) for plan in hopeful if plan.stages]
    fitting = 0
    for _ in range(_MOST_PAIRS):
        pairs = list(dropwhile(lambda pair: not bench.is_sound(pair[1]), pairs))
        if not pairs:
            break
        first, second = pairs[0]
        yield from (proposed := joined(bench, first, second))
        if not bench.keeps_bound(proposed[0]):
            pairs = [(start, end) for start, end in pairs if end is not second or trials.ms(start) < trials.ms(first)]
            continue
        if not fitting:
            seconds = [second, *_second_stages(bench, first, singles, bench.latency_bound)]
            safest = next(filter(bench.is_sound, sorted(seconds, key=trials.risk)))
            if safest is not second:
                yield from joined(bench, first, safest)
        pairs, fitting = [(start, end) for start, end in pairs if start is not first], fitting + 1
        if fitting == _FIRST_STAGES:
            break
    return draft


def joined(bench: Workbench, first: Candidate, second: Candidate) -> list[Candidate]:
    """Return a pair's plans, once its file has been timed beside the original, which bounds it."""
    trials, always = bench.trials, built(bench, _plan(first, second, _ANY_LEAD))
    trials.retime([always], _JOINED_SECONDS, beside=trials.original)
    if 1 < trials.ms(always) / bench.latency_bound < _TIMING_NOISE:  # a near miss may have been chance
        trials.retime([always], _JOINED_SECONDS, beside=trials.original)
    return list(_at_each_margin(bench, first, second, always))


def roomy_bound(bench: Workbench) -> float:
    """Return what two stages may take apart, if they are to be sure of keeping the latency bound once joined."""
    return bench.latency_bound / _JOINING_COST


def quickest_of_all(bench: Workbench, singles: Sequence[Candidate], slowest: float) -> Candidate | None:
    return min(_hopeful_plans(bench, singles, slowest), key=bench.trials.ms, default=None)


def _hopeful_plans(bench: Workbench, singles: Sequence[Candidate], slowest: float) -> Iterator[Candidate]:
    return (plan for first in singles for plan in _quickest_plans(bench, first, singles, slowest))


def _quickest_plans(
    bench: Workbench, first: Candidate, singles: Sequence[Candidate], slowest: float
) -> Iterator[Candidate]:
    """Yield, for each second stage, the fastest plan that is forecast to keep the budget."""
    for second in _second_stages(bench, first, singles, slowest):
        if safe := [plan for plan in _at_each_margin(bench, first, second) if bench.forecast(plan) <= bench.budget]:
            yield min(safe, key=bench.trials.ms)


def promised_ms(
    bench: Workbench, candidate: Candidate, singles: Sequence[Candidate], left: float = 1.0, least: float = 1.0
) -> float:
    """Return the time that a candidate leads to within the budget, alone or as a first stage.

    Later techniques will have `left` that share of a first stage's time. Going past the latency bound costs extra,
    unless they can prevent it, by leaving the `least` share and trimming the second stage.
    """
    trials, ways, saved, most_saved = bench.trials, [candidate], 0.0, 0.0
    if bench.forecast(candidate) > bench.budget:
        ways = [] if bench.one_stage else list(_quickest_plans(bench, candidate, singles, math.inf))
        saved, most_saved = ((1 - share) * trials.ms(candidate) for share in (left, min(left, least)))

    def overrun(way: Candidate) -> float:
        if way.stages is None:
            return max(1, trials.ms(way) / bench.latency_bound)
        second = trials.ms(way.stages.second)
        trimmed = second - np.clip(_TRIMMED_TO * bench.latency_bound, second / TRIMMING_SPEEDUP, second)
        return max(1, (trials.slowest_ms(way) - most_saved - trimmed) / roomy_bound(bench))

    return min(((trials.ms(way) - saved) * overrun(way) ** _OVERRUN_POWER for way in ways), default=math.inf)


def most_promising(bench: Workbench, drafts: Sequence[Draft], left: float, least: float = 1.0) -> Draft:
    """The first draft is the one that the others were made from."""
    singles = [*drafts[0].earlier, *(each.candidate for each in drafts[1:])]
    return min(drafts, key=lambda each: promised_ms(bench, each.candidate, singles, left, least))


def built(bench: Workbench, plan: Candidate) -> Candidate:
    """Make the file of a plan."""
    stages = plan.stages
    assert stages is not None and stages.first.graph is not None and stages.second.graph is not None
    whole_batch = bench.card.target == "openvino"  # it runs one picture at a time, and is slow on a shape that varies
    first, second = stages.first.graph, stages.second.graph
    shared = shared_values(first, second) if stages.is_one_network else []
    graph = staged(first, second, stages.margin, bench.trials.scoring, whole_batch, shared)
    cards = [card for each in (stages.first, stages.second) if (card := each.file.card)]
    own = [", ".join(bench.steps_of(each)) for each in (stages.first, stages.second)]
    share = 1.0 if stages.margin == _ANY_LEAD else bench.trials.passed_on(stages.first, stages.margin)
    card = structs.replace(bench.card, second_stage=SecondStage(margin=stages.margin, share=share))
    precision: Precision = "int8" if any(each.precision == "int8" for each in cards) else "fp32"
    steps = [f"first stage [{own[0]}]", f"second stage [{own[1]}]"]
    return replace(bench, card=card).candidate(plan.name, graph, precision, steps, "fitted")


def _second_stages(bench: Workbench, first: Candidate, singles: Sequence[Candidate], slowest: float) -> list[Candidate]:
    trials = bench.trials
    return [
        second
        for second in singles
        if trials.ms(first) < trials.ms(second)
        and bench.forecast(second) <= bench.budget
        and trials.slowest_ms(_plan(first, second, 0.0)) <= slowest
    ]


def _at_each_margin(
    bench: Workbench, first: Candidate, second: Candidate, always: Candidate | None = None
) -> Iterator[Candidate]:
    margins = bench.trials.scoring.margins(bench.trials.logits(first, "timing"))
    for margin in dict.fromkeys(np.quantile(margins, _SHARES).astype(np.float32).tolist()):
        yield _plan(first, second, margin, always)


def _plan(first: Candidate, second: Candidate, margin: float, always: Candidate | None = None) -> Candidate:
    stages = Stages(first, second, margin, always)
    rest = "the rest" if stages.is_one_network else second.name
    name = f"two stages: {first.name}; then {rest}, if its lead is under {margin:.2f}"
    return Candidate(name, first.file, "fitted", stages=stages)
