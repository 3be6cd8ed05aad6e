"""An earlier end: the last layers tell a thousand classes apart, and a few can often be told apart before them."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fmx.data.datasets import Dataset
from fmx.graph import graphs
from fmx.graph.exits import ended_at, feature_width, possible_exits, with_pooled
from fmx.graph.layer_table import total_flops
from fmx.optimizer.candidates import Candidate, Draft
from fmx.optimizer.least_squares import Fit, best_ridge
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import AFTER_PRUNING, joined, most_promising, promised_ms
from fmx.optimizer.workbench import Proposals, Workbench

_SHARES = np.linspace(0.5, 0.9, 9)  # of the time; one exit is weighed between each two
_LATEST_WORTH_TRYING = 0.85  # pruning saves as much, on ResNet-18 and ResNet-50
_PICTURES, _PICTURES_PER_CLASS = 1024, 20
_ERROR_POWER = 0.65  # the close calls grow about as the squared error to this power, on five flower networks
_FAITHFUL_SHARE = 0.9  # of the budget; the exit needs the rest
_WHOLE_BUDGETS_WORTH = 0.25  # of the time; measured on MobileNetV3 and EfficientNet
_MIDWAY_AT_BEST = 0.65  # of the whole network's time
_GATE_COST = 1.01  # the slowest picture pays for the exit too
_SAFE_LEAD = 2.6  # times the root of an exit's squared error; measured on MobileNetV3


def end_early(bench: Workbench, draft: Draft) -> Proposals:
    if not (exits := _exits(bench, draft.graph, draft.candidate)):
        return draft
    pictures = bench.trials.splits.for_refitting(total_flops(draft.graph)).select(slice(_PICTURES))
    fits = _fits(bench, draft, draft.graph, exits, pictures)
    own, least = bench.trials.ms(draft.candidate), min(fit.miss for fit in fits.values()) + 1e-30
    passed_on = np.clip(promised_ms(bench, draft.candidate, draft.earlier) - own, own / 2, 2 * own)
    # An exit saves some of the first stage's own time, and its errors pass more pictures on.
    costs = {at: AFTER_PRUNING * own * exits[at] + passed_on * (fits[at].miss / least) ** _ERROR_POWER for at in exits}
    best = min(costs, key=costs.__getitem__)
    if exits[best] > _LATEST_WORTH_TRYING:
        return draft
    graph, step = _ended(draft.graph, best, fits[best])
    cut = finished(bench, draft.changed(graph, step, name=f"ended at {exits[best]:.0%}"))
    yield cut.candidate
    return most_promising(bench, [draft, cut], AFTER_PRUNING)


def answer_midway(bench: Workbench, draft: Draft) -> Proposals:
    """Where no separate first stage fitted in the slowest picture's time, use the start of the second: that is free."""
    for whole in () if bench.one_stage else _ever_safer(bench, draft):
        if _is_outdone(bench, draft, whole) or not (start := _start_of(bench, draft, whole)):
            break
        yield start
        yield from (proposed := joined(bench, start, whole))
        if bench.is_sound(proposed[0]):
            break
    return draft


def _ever_safer(bench: Workbench, draft: Draft) -> Iterator[Candidate]:
    """Yield the best network to answer midway through, then the best that is safer than that, and so on."""

    def cost(whole: Candidate) -> float:
        """What it spends of the budget is lost to the exit, which then passes more pictures on."""
        return bench.trials.ms(whole) * (1 + _WHOLE_BUDGETS_WORTH * bench.trials.risk(whole) / bench.budget)

    ceiling = _FAITHFUL_SHARE * bench.budget
    for whole in sorted((each for each in draft.earlier if not each.stages), key=cost):
        has_room = _GATE_COST * bench.trials.ms(whole) <= bench.latency_bound
        if has_room and bench.forecast(whole) < ceiling and bench.is_sound(whole):
            ceiling = bench.forecast(whole)
            yield whole


def _is_outdone(bench: Workbench, draft: Draft, whole: Candidate) -> bool:
    quicker = (each for each in draft.earlier if bench.trials.ms(each) < _MIDWAY_AT_BEST * bench.trials.ms(whole))
    return any(bench.would_do(each) and bench.is_sound(each) for each in quicker)


def _start_of(bench: Workbench, draft: Draft, whole: Candidate) -> Candidate | None:
    trials = bench.trials
    assert whole.graph is not None and whole.file.card is not None
    if not (exits := _exits(bench, whole.graph, whole)):
        return None
    fits, costs = _fits(bench, draft, whole.graph, exits, trials.splits.calibration), {}
    for at, features in _features(bench, whole.graph, exits, trials.splits.timing).items():
        leads = trials.scoring.margins(trials.scoring.logits(features @ fits[at].weight.T + fits[at].bias))
        costs[at] = exits[at] + (1 - exits[at]) * np.mean(leads < _SAFE_LEAD * np.sqrt(fits[at].miss))
    best = min(costs, key=costs.__getitem__)
    graph, step = _ended(whole.graph, best, fits[best])
    name, steps = f"{whole.name}, up to {exits[best]:.0%}", [*bench.steps_of(whole), step]
    return replace(bench.candidate(name, graph, whole.file.card.precision, steps, "fitted"), start_of=whole)


def _exits(bench: Workbench, model: ir.Model, built: Candidate) -> dict[ir.Value, float]:
    """Return a few values, each with the share of the time that is spent by then."""
    classes = graphs.channel_count(model.graph.outputs[0])
    if not bench.prune or len(bench.trials.splits.calibration) < _PICTURES_PER_CLASS * classes:
        return {}
    times = bench.layer_times(built)
    spent = np.cumsum([times.get(graphs.name_of(node), 0) for node in model.graph])
    shares = {node.outputs[0]: float(each / spent[-1]) for node, each in zip(model.graph, spent, strict=True)}
    widest = {}
    for value in sorted(possible_exits(model), key=lambda value: (feature_width(value), shares[value])):
        if _SHARES[0] < shares[value] <= _SHARES[-1]:
            widest[np.searchsorted(_SHARES, shares[value])] = value
    return {value: shares[value] for value in widest.values()}


def _features(
    bench: Workbench, model: ir.Model, exits: Collection[ir.Value], pictures: Dataset
) -> dict[ir.Value, np.ndarray]:
    rows = bench.outputs(with_pooled(model, list(map(graphs.name_of, exits))), pictures)
    return dict(zip(exits, np.split(rows, np.cumsum(list(map(feature_width, exits)))[:-1], axis=1), strict=True))


def _fits(
    bench: Workbench, draft: Draft, model: ir.Model, exits: Collection[ir.Value], pictures: Dataset
) -> dict[ir.Value, Fit]:
    wanted = bench.wanted(draft, len(pictures))
    return {at: best_ridge(rows, wanted) for at, rows in _features(bench, model, exits, pictures).items()}


def _ended(model: ir.Model, at: ir.Value, fit: Fit) -> tuple[ir.Model, str]:
    """Return the graph, and the step for its card."""
    layer = at.producer()
    assert layer is not None
    return ended_at(model, graphs.name_of(at), fit.weight, fit.bias), f"end early (at {layer.name})"
