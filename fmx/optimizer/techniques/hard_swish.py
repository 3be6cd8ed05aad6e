"""Hard swishes, fitted to each channel, for swishes, which take a seventh of an EfficientNet's time."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import numpy as np
import onnx_ir as ir
from scipy.special import expit

from fmx.graph import graphs
from fmx.graph.probe import Probe, by_channel, sample_positions
from fmx.graph.swishes import HardSwish, Swish, hardened, swishes
from fmx.optimizer.candidates import Draft
from fmx.optimizer.disturbance import Disturbance
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.workbench import Proposals, Workbench

_SLOPES, _SHIFTS = (0.55, 0.67, 0.8, 0.93, 1.07, 1.25, 1.5), (-0.3, -0.15, 0, 0.15, 0.3, 0.5)
_BATCHES, _POSITIONS, _QUANTILES = 8, 49, 128
_LEANING = 1e-3  # tuned on EfficientNet-B0, as the grid was
_SHARES = (0.45, 0.6, 0.8, 1.0)  # of the numbers that go through a swish
_MOST_RISK = 0.2  # of the budget; this network is the second stage too, and trimming it buys more with the rest


def harden(bench: Workbench, draft: Draft) -> Proposals:
    """Replace those that move the logits least for their size, and more of them while the network stays faithful."""
    # INT8 kernels fuse neither kind, and OpenVINO fuses both.
    if not bench.prune or draft.int8 or bench.card.target == "openvino":
        return draft
    found = {name: each for name, each in swishes(draft.graph).items() if math.prod(graphs.sizes(each.output)[1:]) > 1}
    if not found:
        return draft
    fits = fitted(draft.graph, found, bench.range_batches[:_BATCHES], bench.trials.threads)
    all_hard = bench.candidate("hard swishes", hardened(draft.graph, fits), "fp32", ["hard swish"], "fitted")
    if not bench.gains_a_little(all_hard, draft.earlier[0]):
        return draft  # ranking them takes half a minute
    sizes = {name: math.prod(graphs.sizes(each.output)) for name, each in found.items()}
    disturbance = Disturbance(bench, draft.graph)
    order = sorted(found, key=lambda name: disturbance(hardened(draft.graph, {name: fits[name]})) / sizes[name])
    reached = np.cumsum([sizes[name] for name in order]) / sum(sizes.values())
    best = draft
    for count in dict.fromkeys(np.searchsorted(reached, _SHARES) + 1):
        graph = hardened(draft.graph, {name: fits[name] for name in order[:count]})
        changed = draft.changed(graph, f"hard swish (after {', '.join(order[:count])})")
        trial = finished(bench, replace(changed, names=(f"{count} hard swish(es)",)), faithful=True)
        yield trial.candidate
        is_too_risky = bench.trials.risk(trial.candidate) > _MOST_RISK * bench.budget
        if is_too_risky or not bench.gains_a_little(trial.candidate, draft.candidate):
            break
        best = trial
    return best


def fitted(
    model: ir.Model, found: dict[str, Swish], batches: Iterable[np.ndarray], threads: int
) -> dict[str, HardSwish]:
    probe = Probe(model, [each.layer.outputs[0] for each in found.values()], threads=threads)
    rng, rows = np.random.default_rng(0), defaultdict(list)
    for batch in batches:
        for name, values in zip(found, probe(batch).values(), strict=True):
            rows[name].append(sample_positions(by_channel(values, len(batch), values.shape[1]), _POSITIONS, rng))
    return {name: _nearest(_quantiles(np.concatenate(rows[name])), each.takes_offset) for name, each in found.items()}


def _quantiles(rows: np.ndarray) -> np.ndarray:
    step = math.ceil(len(rows) / _QUANTILES)
    return np.sort(rows, axis=0)[step // 2 :: step]


def _nearest(inputs: np.ndarray, with_offset: bool) -> HardSwish:
    """`inputs` has a column for each channel. Slope and shift come from a grid, and the rest from least squares."""
    wanted, fits, misses = inputs * expit(inputs), [], []
    for slope, shift in product(_SLOPES, _SHIFTS):
        moved = slope * (inputs + shift)
        hard = moved * np.clip(moved / 6 + 0.5, 0, 1)
        centred = hard - with_offset * hard.mean(axis=0)
        # A channel that was silent here may not always be, so the scale leans to what is right for large inputs.
        scale = ((centred * wanted).mean(axis=0) + _LEANING / slope) / ((centred**2).mean(axis=0) + _LEANING)
        offset = with_offset * (wanted - scale * hard).mean(axis=0)
        fits.append(np.broadcast_arrays(slope, shift, scale, offset))
        misses.append(np.square(wanted - scale * hard - offset).mean(axis=0))
    return HardSwish(*np.array(fits, np.float32)[np.argmin(misses, axis=0), :, np.arange(inputs.shape[1])].T)
