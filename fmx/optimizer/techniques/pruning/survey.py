"""What the original model does on the calibration pictures, which every pruned candidate reuses."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import ChannelMap
from fmx.graph.probe import Probe, by_channel, sample_positions
from fmx.optimizer.least_squares import MAX_UNKNOWNS, Moments
from fmx.optimizer.techniques.pruning.stages import Sampler, Stage, plan_stages
from fmx.optimizer.techniques.pruning.surgery import Spread

# About the noise that INT8 activations add, as a share of a channel's variance. Weights must not amplify it.
NOISE = 5e-4
_MOMENT_ROWS = 24_000
_MOST_TARGETS = 150_000_000  # numbers, for all layers together
_HALF_RANGE = (0.01, 1000)  # of the first batch's peak, with room for later ones


@dataclass(frozen=True)
class Survey:
    stages: list[Stage]
    samplers: dict[str, Sampler]  # by layer
    targets: dict[str, np.ndarray]  # by layer: its outputs at the sampled positions, before the activation
    skips: dict[str, str]  # by layer that ends a residual branch: the value that it is added to. Its target is the sum


def survey(model: ir.Model, whole: ir.Model, batches: Sequence[np.ndarray], threads: int) -> Survey:
    """The targets come from `whole`: the same network, before any of its branches were dropped."""
    stages = plan_stages(model, len(batches))
    samplers, skips, wanted = _samplers(stages, whole, _reordered(model)), {}, {}
    for stage in stages:
        for name in filter(samplers.__contains__, stage.layers):
            wanted[name] = output = whole.graph.node(name).outputs[0]
            if (skip := _skip(model.graph.node(name))) in stage.frontier:
                skips[name], wanted[name] = skip, output.consumers()[0].outputs[0]
    targets = _sampled(Probe(whole, list(wanted.values()), threads=threads), wanted, samplers, batches)
    return Survey(stages, samplers, targets, skips)


def _samplers(stages: list[Stage], whole: ir.Model, left_out: set[str]) -> dict[str, Sampler]:
    """Return one for each layer that can be refitted. In a wide network, they all take fewer rows."""
    layers = {
        whole.graph.node(name): stage.batches for stage in stages for name in stage.layers if name not in left_out
    }
    layers = {node: batches for node, batches in layers.items() if graphs.weights(node)[0][0].size <= MAX_UNKNOWNS}
    total = sum(
        Sampler.for_layer(node, batches).rows * len(graphs.weights(node)[0]) for node, batches in layers.items()
    )
    share = min(1, _MOST_TARGETS / max(1, total))
    return {graphs.name_of(node): Sampler.for_layer(node, batches, share) for node, batches in layers.items()}


def _skip(layer: ir.Node) -> str:
    join = graphs.sole_consumer(output := layer.outputs[0])
    others = set(graphs.operands(join)) - {output} if join and graphs.is_op(join, "Add") else set()
    return next((graphs.name_of(each) for each in others if graphs.sizes(each) == graphs.sizes(output)), "")


def _reordered(model: ir.Model) -> set[str]:
    """After tokens are picked by rank, a pruned network's rows are no longer the original's."""
    after: set[ir.Node] = set()
    for node in model.graph:
        if graphs.is_op(node, "TopK") or after.intersection(node.predecessors()):
            after.add(node)
    return set(map(graphs.name_of, after))


def _sampled(
    probe: Probe, wanted: Mapping[str, ir.Value], samplers: Mapping[str, Sampler], batches: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """Half precision halves what is most of a search's memory."""
    targets: dict[str, np.ndarray] = {}
    for number, batch in enumerate(batches):
        values = probe(batch)
        for name, sampler in samplers.items():
            if number < sampler.batches:
                rows = sampler.take(values[graphs.name_of(wanted[name])], number)
                if not number:
                    fits_half = _HALF_RANGE[0] < np.abs(rows).max() < _HALF_RANGE[1]
                    targets[name] = np.empty((sampler.batches, *rows.shape), np.float16 if fits_half else np.float32)
                targets[name][number] = rows
    return {name: rows.reshape(-1, rows.shape[2]) for name, rows in targets.items()}


def spreads(model: ir.Model, channels: ChannelMap, batches: Sequence[np.ndarray], threads: int) -> dict[str, Spread]:
    sources = [graphs.operand(model.graph.node(layers[0])) for layers in channels.readers.values()]
    probe, rng = Probe(model, sources, threads=threads), np.random.default_rng(0)
    moments: dict[str, Moments] = defaultdict(Moments)
    for batch in batches:
        for name, values in probe(batch).items():
            count = math.ceil(_MOMENT_ROWS / (len(batches) * len(batch)))
            moments[name].add(sample_positions(by_channel(values, len(batch), channels.width(name)), count, rng))
    return {name: _spread(moments.pop(name)) for name in list(moments)}


def _spread(moments: Moments) -> Spread:
    count, mean, covariance = moments.count, moments.mean, moments.covariance
    variance = np.diag(covariance).clip(0)
    # With few rows, channels look more predictable than they are.
    floor = NOISE * variance.mean() + 0.01 * len(mean) / count * variance + 1e-9 * (mean**2).mean() + 1e-30
    return Spread(mean, covariance + np.diag(floor))
