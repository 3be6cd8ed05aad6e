"""Refitting a pruned network, layer by layer, from its own inputs to the original's outputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from fmx.graph import graphs
from fmx.graph.probe import Probe
from fmx.optimizer.least_squares import damped
from fmx.optimizer.techniques.pruning.factoring import factor, is_factorable
from fmx.optimizer.techniques.pruning.stages import patches
from fmx.optimizer.techniques.pruning.survey import NOISE, Survey
from fmx.optimizer.techniques.pruning.taps import thin

_RELU_ROUNDS = 4
_ROWS_OF_TRUST = 2  # for each unknown; tuned on ResNet-18, ResNet-50 and MobileNetV3


class Terms(NamedTuple):
    """What is left of a layer, and what all of its time is worth to `thin` and to `factor`."""

    outputs: np.ndarray  # which of the original's
    taps_worth: float
    factors_worth: float
    effects: np.ndarray | None  # of the original's outputs on the logits


def refit(
    model: ir.Model, survey: Survey, terms: Mapping[str, Terms], batches: Sequence[np.ndarray], threads: int
) -> None:
    """Going in order lets each layer make up for the errors of those before it."""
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
            targets = survey.targets[name].take(terms[name].outputs, axis=1).astype(np.float32)
            if skip := survey.skips.get(name):  # a branch also makes up for the errors that went round it
                added = np.concatenate([sampler.take(each[skip], n) for n, each in enumerate(frontiers)])
                _fit(node, rows, targets, added, node.outputs[0].consumers()[0], terms[name])
            else:
                _fit(node, rows, targets, 0.0, node, terms[name])


def _fit(
    node: ir.Node, rows: np.ndarray, sums: np.ndarray, added: np.ndarray | float, last: ir.Node, terms: Terms
) -> None:
    """Make the layer's outputs plus `added` give `sums` at the node `last`, in as little time as pays."""
    mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    rows -= mean
    covariance = damped(rows.T @ rows / len(rows), NOISE).astype(np.float32)
    if terms.taps_worth and node.op_type == "Conv":
        kept = thin(node, covariance, terms.taps_worth)
        rows, mean, covariance = rows.take(kept, axis=1), mean[kept], covariance[np.ix_(kept, kept)]
    weight, _ = graphs.weights(node)
    is_rectified = graphs.is_op(graphs.sole_consumer(last.outputs[0]), "Relu")
    solution, offset = _solved(rows, covariance, weight.reshape(len(weight), -1), sums, added, is_rectified)
    graphs.set_weights(node, solution.T.reshape(weight.shape), offset - mean @ solution)
    if terms.factors_worth and terms.effects is not None and is_factorable(node):
        factor(node, mean, covariance, terms.effects[:, terms.outputs], terms.factors_worth)


def _solved(
    rows: np.ndarray,
    covariance: np.ndarray,
    present: np.ndarray,
    sums: np.ndarray,
    added: np.ndarray | float,
    is_rectified: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight for those centred rows, outputs last, and the offset."""
    # Rows from one picture are much alike, so they are scarcer than they look. The fit leans on the present weights.
    pull = _ROWS_OF_TRUST * rows.shape[1] / len(rows) * np.diag(covariance)
    # The pull conditions it well enough for float32. NumPy would work in float64, on three copies.
    root = torch.linalg.cholesky(torch.from_numpy(covariance + np.diag(pull)))
    prior = (pull * present).T

    # Under a Relu, any negative output is as good as another, so those targets follow the fit down.
    goal = sums - added
    highest, lowest = np.maximum(sums, 0) - added, np.where(sums > 0, goal, -np.inf)
    for remaining in reversed(range(_RELU_ROUNDS if is_rectified else 1)):
        offset = goal.mean(axis=0, dtype=np.float64).astype(np.float32)
        solution = torch.cholesky_solve(torch.from_numpy(rows.T @ goal / len(rows) + prior), root).numpy()
        if remaining:
            goal = rows @ solution
            goal += offset
            goal.clip(lowest, highest, out=goal)
    return solution, offset
