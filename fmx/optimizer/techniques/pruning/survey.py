"""One pass of the original model over the calibration pictures, which every pruned candidate reuses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import ChannelMap
from fmx.graph.probe import Probe, sample_positions
from fmx.optimizer.least_squares import Moments
from fmx.optimizer.techniques.pruning.stages import Sampler, Stage, plan_stages
from fmx.optimizer.techniques.pruning.surgery import Spread

# About the noise that INT8 activations add, as a share of a channel's variance. Weights must not amplify it.
NOISE = 5e-4
_MOMENT_ROWS = 24_000
MAX_UNKNOWNS = 5_000  # per output. A larger layer is not refitted: its Gram matrix would take gigabytes.


@dataclass(frozen=True)
class Survey:
    stages: list[Stage]
    samplers: dict[str, Sampler]  # by layer
    targets: dict[str, np.ndarray]  # by layer: its outputs at the sampled positions, before the activation
    moments: dict[str, Spread]  # by value


def survey(model: ir.Model, channels: ChannelMap, batches: Sequence[np.ndarray], threads: int) -> Survey:
    stages = plan_stages(model, len(batches))
    nodes = {graphs.name_of(node): node for node in model.graph}
    samplers = {
        name: Sampler.for_layer(nodes[name], stage.batches)
        for stage in stages
        for name in stage.layers
        if graphs.weights(nodes[name])[0][0].size <= MAX_UNKNOWNS
    }
    sources = [graphs.operand(nodes[layers[0]]) for layers in channels.readers.values()]
    probe = Probe(
        model, list(dict.fromkeys([*(nodes[name].outputs[0] for name in samplers), *sources])), threads=threads
    )
    targets: dict[str, np.ndarray] = {}
    moments: dict[str, Moments] = defaultdict(Moments)
    rng = np.random.default_rng(0)
    for number, batch in enumerate(batches):
        values = probe(batch)
        for name, sampler in samplers.items():
            if number < sampler.batches:
                rows = sampler.take(values[graphs.name_of(nodes[name].outputs[0])], number)
                if not number:
                    targets[name] = np.empty((sampler.batches, *rows.shape), np.float32)
                targets[name][number] = rows
        for name in channels.readers:
            by_channel = values[name].reshape(len(batch), channels.width(name), -1)
            rows = sample_positions(by_channel, -(-_MOMENT_ROWS // (len(batches) * len(batch))), rng)
            moments[name].add(rows)
    targets = {name: rows.reshape(-1, rows.shape[2]) for name, rows in targets.items()}
    return Survey(stages, samplers, targets, {name: _spread(each) for name, each in moments.items()})


def _spread(moments: Moments) -> Spread:
    count, mean, covariance = moments.count, moments.mean, moments.covariance
    variance = np.diag(covariance).clip(0)
    # With few rows, channels look more predictable than they are.
    floor = NOISE * variance.mean() + 0.01 * len(mean) / count * variance + 1e-9 * (mean**2).mean() + 1e-30
    return Spread(mean, covariance + np.diag(floor))
