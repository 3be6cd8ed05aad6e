"""Refitting a pruned network, layer by layer, from its own inputs to the original's outputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.probe import Probe
from fmx.optimizer.least_squares import damped
from fmx.optimizer.techniques.pruning.stages import patches
from fmx.optimizer.techniques.pruning.survey import NOISE, Survey
from fmx.optimizer.techniques.pruning.taps import thin

_RELU_ROUNDS = 4


def refit(
    model: ir.Model,
    survey: Survey,
    kept_outputs: Mapping[str, np.ndarray],
    worth: Mapping[str, float],
    batches: Sequence[np.ndarray],
    threads: int,
) -> None:
    """Going in order lets each layer make up for the errors of those before it. Layers in `worth` may lose taps."""
    nodes = {graphs.name_of(node): node for node in model.graph}
    values = ir.convenience.create_value_mapping(model.graph)
    frontiers: list[dict[str, np.ndarray]] = []
    known: Sequence[str] = ()
    for stage in survey.stages:
        if frontiers:
            fresh = [values[name] for name in stage.frontier if name not in known]
            advance = Probe(model, fresh, [values[name] for name in known], threads)
            for number, frontier in enumerate(frontiers):
                both = frontier | advance(frontier)
                frontiers[number] = {name: both[name] for name in stage.frontier}
        known = stage.frontier
        if len(frontiers) < stage.batches:  # the values are smaller by now, so more pictures fit
            from_start = Probe(model, [values[name] for name in stage.frontier], threads=threads)
            frontiers += [from_start(batches[number]) for number in range(len(frontiers), stage.batches)]
        for name in filter(survey.samplers.__contains__, stage.layers):
            node, sampler = nodes[name], survey.samplers[name]
            source = graphs.name_of(graphs.operand(node))
            rows = np.empty((sampler.rows, graphs.weights(node)[0][0].size), np.float32)
            for number, part in enumerate(np.split(rows, len(frontiers))):
                part[:] = sampler.take(patches(node, frontiers[number][source]), number)
            targets = survey.targets[name].take(kept_outputs[name], axis=1).astype(np.float32)
            if skip := survey.skips.get(name):  # a branch also makes up for the errors that went round it
                added = np.concatenate([sampler.take(each[skip], n) for n, each in enumerate(frontiers)])
                _fit(node, rows, targets, added, node.outputs[0].consumers()[0], worth.get(name, 0.0))
            else:
                _fit(node, rows, targets, 0.0, node, worth.get(name, 0.0))


def _fit(
    node: ir.Node, rows: np.ndarray, sums: np.ndarray, added: np.ndarray | float, last: ir.Node, worth: float
) -> None:
    """Solve a ridge regression, so that the layer's outputs plus `added` give `sums` at the node `last`.

    Where rows are scarce, it leans on the weights that the layer has now.
    """
    targets = sums - added
    mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    rows -= mean
    gram, scarcity = rows.T @ rows, 0.02 * (rows.shape[1] / len(rows)) ** 2
    pull = scarcity * np.trace(gram) / len(gram)
    gram = damped(gram, NOISE + scarcity)
    if worth and node.op_type == "Conv":
        kept = thin(node, gram, rows.T @ targets, worth)
        rows, mean, gram = rows.take(kept, axis=1), mean[kept], gram[np.ix_(kept, kept)]
    weight, _ = graphs.weights(node)
    inverse = np.linalg.inv(gram)
    prior = pull * weight.reshape(len(weight), -1).T

    # Under a Relu, any negative output is as good as another, so those targets follow the fit down.
    rounds = _RELU_ROUNDS if graphs.is_op(graphs.sole_consumer(last.outputs[0]), "Relu") else 1
    goal, highest, lowest = targets, np.maximum(sums, 0) - added, np.where(sums > 0, targets, -np.inf)
    for remaining in reversed(range(rounds)):
        offset = goal.mean(axis=0, dtype=np.float64).astype(np.float32)
        solution = (inverse @ (rows.T @ goal + prior)).astype(np.float32)
        if remaining:
            goal = rows @ solution
            goal += offset
            goal.clip(lowest, highest, out=goal)
    graphs.set_weights(node, solution.T.reshape(weight.shape), offset - mean @ solution)
