"""An earlier end: the last layers tell a thousand classes apart, and a few can often be told apart before them."""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.exits import ended_at, feature_width, possible_exits, with_pooled
from fmx.optimizer.candidates import Draft
from fmx.optimizer.least_squares import best_ridge
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import AFTER_PRUNING, most_promising, promised_ms
from fmx.optimizer.workbench import Proposals, Workbench

_SHARES = np.linspace(0.5, 0.9, 9)  # of the time; one exit is weighed between each two
_PICTURES, _PICTURES_PER_CLASS = 1024, 20
_ERROR_POWER = 0.65  # the close calls grow about as the squared error to this power, on five flower networks


def end_early(bench: Workbench, draft: Draft) -> Proposals:
    trials, classes = bench.trials, graphs.channel_count(draft.graph.graph.outputs[0])
    if not bench.prune or len(trials.splits.calibration) < _PICTURES_PER_CLASS * classes:
        return draft
    if not (exits := _widest_exits(draft.graph, bench.layer_times(draft.candidate))):
        return draft
    rows = bench.outputs(with_pooled(draft.graph, list(map(graphs.name_of, exits))), _PICTURES)
    wanted = bench.wanted(draft)[:_PICTURES]
    parts = np.split(rows, np.cumsum(list(map(feature_width, exits)))[:-1], axis=1)
    fits = {value: best_ridge(features, wanted) for value, features in zip(exits, parts, strict=True)}
    own, least = trials.ms(draft.candidate), min(fit.miss for fit in fits.values()) + 1e-30
    passed_on = np.clip(promised_ms(bench, draft.candidate, draft.earlier) - own, own / 2, 2 * own)
    # An exit saves some of the first stage's own time, and its errors pass more pictures on.
    costs = {at: AFTER_PRUNING * own * exits[at] + passed_on * (fits[at].miss / least) ** _ERROR_POWER for at in exits}
    best = min(costs, key=costs.__getitem__)
    graph, layer = ended_at(draft.graph, graphs.name_of(best), fits[best].weight, fits[best].bias), best.producer()
    assert layer is not None
    cut = finished(bench, draft.changed(graph, f"end early (at {layer.name})", name=f"ended at {exits[best]:.0%}"))
    yield cut.candidate
    return most_promising(bench, [draft, cut], AFTER_PRUNING)


def _widest_exits(model: ir.Model, times: dict[str, float]) -> dict[ir.Value, float]:
    """Return a few values, each with the share of the time that is spent by then."""
    spent = np.cumsum([times.get(graphs.name_of(node), 0) for node in model.graph])
    shares = {node.outputs[0]: float(each / spent[-1]) for node, each in zip(model.graph, spent, strict=True)}
    widest = {}
    for value in sorted(possible_exits(model), key=lambda value: (feature_width(value), shares[value])):
        if _SHARES[0] < shares[value] <= _SHARES[-1]:
            widest[np.searchsorted(_SHARES, shares[value])] = value
    return {value: shares[value] for value in widest.values()}
