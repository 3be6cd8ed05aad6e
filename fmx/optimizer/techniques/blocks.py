"""Dropping whole residual branches: in `x + f(x)`, a network can often do without `f`."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.layer_table import describe, total_flops
from fmx.graph.probe import Probe
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import promised_ms
from fmx.optimizer.workbench import WORTHWHILE, Proposals, Workbench

_SHARES = (0.12, 0.24, 0.36)  # of the arithmetic, to drop
_BATCHES = 8


def drop_blocks(bench: Workbench, draft: Draft) -> Proposals:
    """Drop those that change the logits least for their arithmetic, and more of them while that pays."""
    branches = residual_branches(draft.graph) if bench.prune else {}
    if not branches:
        return draft
    batches, threads, whole = bench.range_batches[:_BATCHES], bench.trials.threads, total_flops(draft.graph)
    means, expected = _token_means(draft.graph, branches, batches[0], threads), _logits(draft.graph, batches, threads)
    prices = {}
    for name in branches:
        trial = without(draft.graph, [name], means)
        prices[name] = np.var(_logits(trial, batches, threads) - expected, axis=0).sum() / max(
            1, whole - total_flops(trial)
        )
    order, best, singles, count = sorted(prices, key=prices.__getitem__), draft, list(draft.earlier), 0
    for share in _SHARES:
        graph = best.graph
        while total_flops(graph) > (1 - share) * whole and count < len(order):
            count += 1
            graph = without(draft.graph, order[:count], means)
        if graph is best.graph:
            continue
        tried = finished(
            bench, draft.changed(graph, f"drop ({', '.join(order[:count])})", name=f"{count} block(s) fewer")
        )
        yield tried.candidate
        singles.append(tried.candidate)
        bench.trials.retime([best.candidate, tried.candidate])
        if promised_ms(bench, tried.candidate, singles) * WORTHWHILE >= promised_ms(bench, best.candidate, singles):
            break
        best = tried
    return best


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
    branches, model = residual_branches(model), model.clone()
    for name in joins:
        node = model.graph.node(name)
        if name in means:
            node.replace_input_with(branches[name], graphs.new_constant(model.graph, f"{name}.mean", means[name]))
            continue
        skip, output = graphs.operand(node, 1 - branches[name]), node.outputs[0]
        follower = graphs.sole_consumer(output)
        is_repeat = follower and graphs.is_op(follower, "Relu") and graphs.is_op(skip.producer(), "Relu")
        (follower.outputs[0] if follower and is_repeat else output).replace_all_uses_with(skip)
    return graphs.tidy(model)


def _token_means(
    model: ir.Model, branches: Mapping[str, int], batch: np.ndarray, threads: int
) -> dict[str, np.ndarray]:
    """A transformer's sums run in float, where adding a constant costs next to nothing."""
    values = {name: graphs.operand(model.graph.node(name), index) for name, index in branches.items()}
    values = {name: value for name, value in values.items() if len(graphs.sizes(value)) == 2}
    seen = Probe(model, list(values.values()), threads=threads)(batch) if values else {}
    return {name: seen[graphs.name_of(value)].mean(axis=0) for name, value in values.items()}


def _logits(model: ir.Model, batches: list[np.ndarray], threads: int) -> np.ndarray:
    probe = Probe(model, list(model.graph.outputs), threads=threads)
    return np.concatenate([each for batch in batches for each in probe(batch).values()])


def _comes_from(value: ir.Value, source: ir.Value) -> bool:
    seen, pending = {value}, [value]
    while pending and source not in seen:
        node = pending.pop().producer()
        fresh = set(graphs.operands(node)) - seen if node else set()
        seen |= fresh
        pending += fresh
    return source in seen and source is not value
