"""Dropping whole branches: those that change the logits least for their time."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.branches import gates, residual_branches, without
from fmx.graph.probe import Probe
from fmx.optimizer.candidates import Draft
from fmx.optimizer.disturbance import Disturbance
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import AFTER_PRUNING, most_promising
from fmx.optimizer.workbench import Proposals, Workbench

_SHARES = (0.1, 0.2, 0.3)  # of the time, to drop
_MOST_GATES = 4  # each takes a pass over the choice pictures
# Shares of the budget: for all that a second stage has lost so far, and for each percent of the time that gates save.
_MOST_RISK, _RISK_PER_PERCENT = 0.3, 0.06  # trimming costs about as much, on EfficientNet and MobileNetV3


class _Branches:
    """A draft's branches, the cheapest to drop first."""

    def __init__(self, bench: Workbench, draft: Draft, branches: Mapping[str, int]) -> None:
        disturbance = Disturbance(bench, draft.graph)
        self._graph, self._times = draft.graph, bench.layer_times(draft.candidate)
        self._means = _means(draft.graph, branches, disturbance.batch, bench.trials.threads)

        def price(name: str) -> float:
            trial = without(draft.graph, [name], self._means)
            return disturbance(trial) / max(1e-6, self.saved(trial))

        self.order = sorted(branches, key=price)

    def without_first(self, count: int) -> tuple[ir.Model, str]:
        """Return the graph, and the step for its card."""
        return without(self._graph, self.order[:count], self._means), f"drop ({', '.join(self.order[:count])})"

    def saved(self, model: ir.Model) -> float:
        """Return the share of the draft's time that went to nodes which this graph lacks."""
        left, whole = (sum(self._times.get(graphs.name_of(n), 0) for n in each.graph) for each in (model, self._graph))
        return 1 - left / whole


def drop_steady_gates(bench: Workbench, draft: Draft) -> Proposals:
    """Some gates hardly vary between pictures. A float network is the second stage too, so it must stay faithful."""
    if not bench.prune or draft.int8 or not (found := gates(draft.graph)):
        return draft
    branches, spent, best = _Branches(bench, draft, found), bench.trials.risk(draft.candidate), draft
    for count in range(1, min(len(found), _MOST_GATES) + 1):
        graph, step = branches.without_first(count)
        names = (*draft.names, f"{count} gate(s) fewer")
        trial = finished(bench, replace(draft.changed(graph, step), names=names), faithful=True)
        yield trial.candidate
        worth = 100 * branches.saved(graph) * _RISK_PER_PERCENT * bench.budget
        if bench.trials.risk(trial.candidate) > min(spent + worth, _MOST_RISK * bench.budget):
            break
        best = trial
    return best


def drop_blocks(bench: Workbench, draft: Draft) -> Proposals:
    """Drop more and more of them, while that pays."""
    found = residual_branches(draft.graph) | gates(draft.graph) if bench.prune else {}
    if not found:
        return draft
    branches, drafts, count = _Branches(bench, draft, found), [draft], 0
    for share in _SHARES:
        graph = drafts[-1].graph
        while branches.saved(graph) < share and count < len(found):
            count += 1
            graph, step = branches.without_first(count)
        if graph is drafts[-1].graph:
            continue
        cut = draft.changed(graph, step, name=f"{count} block(s) fewer")
        drafts.append(finished(bench, replace(cut, whole=draft.graph)))
        yield drafts[-1].candidate
        if most_promising(bench, drafts, AFTER_PRUNING) is not drafts[-1]:
            break
    return most_promising(bench, drafts, AFTER_PRUNING)


def _means(model: ir.Model, branches: Mapping[str, int], batch: np.ndarray, threads: int) -> dict[str, np.ndarray]:
    """Of each gate, and of a transformer's branches, whose sums run in float, where a constant costs little to add."""
    values = {name: graphs.operand(model.graph.node(name), index) for name, index in branches.items()}
    values = {name: value for name, value in values.items() if len(graphs.sizes(value)) == 2 or name in gates(model)}
    seen = Probe(model, list(values.values()), threads=threads)(batch) if values else {}
    axes = {name: (0, 1) if len(graphs.sizes(value)) == 2 else 0 for name, value in values.items()}
    return {name: seen[graphs.name_of(value)].mean(axis=axes[name]) for name, value in values.items()}
