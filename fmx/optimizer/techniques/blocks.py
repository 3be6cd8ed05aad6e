"""Dropping whole branches: a network can often do without the `f` in `x + f(x)`, or with its mean in `x * f(x)`."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import is_dense
from fmx.graph.layer_table import describe
from fmx.graph.probe import Probe
from fmx.optimizer.candidates import Draft
from fmx.optimizer.disturbance import Disturbance
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import AFTER_PRUNING, most_promising
from fmx.optimizer.workbench import Proposals, Workbench

_SHARES = (0.1, 0.2, 0.3)  # of the time, to drop


def drop_blocks(bench: Workbench, draft: Draft) -> Proposals:
    """Drop those that change the logits least for their time, and more of them while that pays."""
    branches = residual_branches(draft.graph) | gates(draft.graph) if bench.prune else {}
    if not branches:
        return draft
    disturbance, times = Disturbance(bench, draft.graph), bench.layer_times(draft.candidate)
    means = _means(draft.graph, branches, disturbance.batch, bench.trials.threads)

    def milliseconds(graph: ir.Model) -> float:
        return sum(times.get(graphs.name_of(node), 0) for node in graph.graph)

    def price(name: str) -> float:
        trial = without(draft.graph, [name], means)
        return disturbance(trial) / max(1e-6, whole - milliseconds(trial))

    whole = milliseconds(draft.graph)
    order, drafts, count = sorted(branches, key=price), [draft], 0
    for share in _SHARES:
        graph = drafts[-1].graph
        while milliseconds(graph) > (1 - share) * whole and count < len(order):
            count += 1
            graph = without(draft.graph, order[:count], means)
        if graph is drafts[-1].graph:
            continue
        cut = draft.changed(graph, f"drop ({', '.join(order[:count])})", name=f"{count} block(s) fewer")
        drafts.append(finished(bench, replace(cut, whole=draft.graph)))
        yield drafts[-1].candidate
        if most_promising(bench, drafts, AFTER_PRUNING) is not drafts[-1]:
            break
    return most_promising(bench, drafts, AFTER_PRUNING)


def gates(model: ir.Model) -> dict[str, int]:
    """Return each Mul that scales channels for a dense layer, as squeeze-excite does, and which input is the scale."""
    return {
        graphs.name_of(node): index
        for node in model.graph
        if graphs.is_op(node, "Mul") and (reader := graphs.sole_consumer(node.outputs[0])) and is_dense(reader)
        for index, (gate, gated) in enumerate((graphs.operands(node), graphs.operands(node)[::-1]))
        if graphs.sizes(gate) == (graphs.channel_count(gated), 1, 1) and _comes_from(gate, gated)
        if graphs.sizes(gate) != graphs.sizes(gated)  # that would be a swish
    }


def residual_branches(model: ir.Model) -> dict[str, int]:
    """Return each Add that joins a branch to the value that it was computed from, and which input is the branch."""
    joins = [model.graph.node(block.join) for block in describe(model)[1] if block.kind == "residual"]
    return {
        graphs.name_of(node): index
        for node in joins
        for index, (branch, skip) in enumerate((graphs.operands(node), graphs.operands(node)[::-1]))
        if graphs.sizes(skip) == graphs.sizes(node.outputs[0]) and _comes_from(branch, skip)
    }


def without(model: ir.Model, joins: Collection[str], means: Mapping[str, np.ndarray]) -> ir.Model:
    """Return a copy without those branches. One that has a mean leaves that behind."""
    branches, model = residual_branches(model) | gates(model), model.clone()
    for name in joins:
        node = model.graph.node(name)
        if node.op_type == "Mul":
            weight, bias = graphs.weights(reader := node.outputs[0].consumers()[0])
            graphs.set_weights(reader, weight * means[name], bias)
            reader.replace_input_with(0, node.inputs[1 - branches[name]])
            continue
        if name in means:
            node.replace_input_with(branches[name], graphs.new_constant(model.graph, f"{name}.mean", means[name]))
            continue
        skip, output = graphs.operand(node, 1 - branches[name]), node.outputs[0]
        follower = graphs.sole_consumer(output)
        is_repeat = follower and graphs.is_op(follower, "Relu") and graphs.is_op(skip.producer(), "Relu")
        (follower.outputs[0] if follower and is_repeat else output).replace_all_uses_with(skip)
    return graphs.tidy(model)


def _means(model: ir.Model, branches: Mapping[str, int], batch: np.ndarray, threads: int) -> dict[str, np.ndarray]:
    """Of each gate, and of a transformer's branches, whose sums run in float, where a constant costs little to add."""
    values = {name: graphs.operand(model.graph.node(name), index) for name, index in branches.items()}
    values = {name: value for name, value in values.items() if len(graphs.sizes(value)) == 2 or name in gates(model)}
    seen = Probe(model, list(values.values()), threads=threads)(batch) if values else {}
    axes = {name: (0, 1) if len(graphs.sizes(value)) == 2 else 0 for name, value in values.items()}
    return {name: seen[graphs.name_of(value)].mean(axis=axes[name]) for name, value in values.items()}


def _comes_from(value: ir.Value, source: ir.Value) -> bool:
    seen, pending = {value}, [value]
    while pending and source not in seen:
        node = pending.pop().producer()
        fresh = set(graphs.operands(node)) - seen if node else set()
        seen |= fresh
        pending += fresh
    return source in seen and source is not value
