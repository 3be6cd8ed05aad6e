"""How much an error in each value matters to the logits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import ChannelMap
from fmx.graph.probe import by_channel
from fmx.optimizer.least_squares import Moments, damped
from fmx.optimizer.techniques.pruning.factoring import is_factorable
from fmx.optimizer.techniques.pruning.gradients import Gradients

_FLOOR = 1e-3  # gradients describe small errors only, so no direction counts for nothing


def weigh_errors(
    model: ir.Model, channels: ChannelMap, batches: Sequence[np.ndarray], threads: int, is_multi_label: bool = False
) -> dict[str, np.ndarray]:
    """Return a matrix M for each value that could be cut, such that an error e in it costs |M e|^2 in the logits.

    M'M sums, over pictures and positions, the outer products of the gradient of the answer's lead over a rival: mostly
    the runner-up, and sometimes a less likely class.
    """
    values = {*channels.readers, *(graphs.name_of(node.outputs[0]) for node in model.graph if is_factorable(node))}
    gradients, rng = Gradients(model, values, threads, is_multi_label), np.random.default_rng(0)
    moments: dict[str, Moments] = defaultdict(Moments)
    for batch in batches:
        for value, gradient in gradients(batch, rng.zipf(2, len(batch))).items():
            rows = by_channel(gradient, len(batch), channels.width(value)).transpose(0, 2, 1)
            moments[value].add(rows.reshape(-1, channels.width(value)))
    return {value: _root(moments.pop(value)) for value in list(moments)}  # wide layers' take much memory


def _root(moments: Moments) -> np.ndarray:
    total = moments.count * (moments.covariance + np.outer(moments.mean, moments.mean))
    return np.linalg.cholesky(damped(total, _FLOOR)).T.astype(np.float32)
