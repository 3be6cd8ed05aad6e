"""How much an error in each value matters to the answers."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import scipy.linalg
from scipy.special import softmax

from fmx.export import graphs
from fmx.export.probe import Probe
from fmx.export.pruning.channels import ChannelMap
from fmx.export.pruning.surgery import absorb
from fmx.export.pruning.survey import Survey

_TRIAL_LOSS = 0.02  # of the readers' output variance: large enough to measure, small enough to act linearly
_TEMPERATURE = 2.0  # spreads the weight over the classes that could plausibly win


def weigh_errors(
    model: ir.Model, channels: ChannelMap, survey: Survey, batches: Sequence[np.ndarray], threads: int
) -> dict[str, np.ndarray]:
    """Return a matrix M for each value, such that an error e in its channels costs about |M e|^2 in the logits.

    M's shape comes from the weights that read the value. Its scale is measured: drop some channels from that value
    alone, and see how far the logits move. It is then discounted by depth, since the refit of each later layer makes up
    for part of the error.
    """

    def logits(graph: ir.Model) -> np.ndarray:
        probe = Probe(graph, graph.graph.outputs[:1], threads=threads)
        return np.concatenate([output for batch in batches for output in probe(batch).values()])

    reference = logits(model)
    likelihood = softmax(reference / _TEMPERATURE, axis=1)
    depths = {layer: depth for depth, stage in enumerate(survey.stages, 1) for layer in stage.layers}
    matrices, moments = {}, survey.moments
    for value, layers in channels.readers.items():
        trial = model.clone()
        readers = [node for node in trial.graph if node.name in layers]
        width, covariance = channels.width(value), moments[value].covariance
        taps = [graphs.weights(node)[0].reshape(len(graphs.weights(node)[0]), width, -1) for node in readers]
        matrix = np.concatenate([weight.transpose(0, 2, 1).reshape(-1, width) for weight in taps]).astype(np.float64)
        matrix = scipy.linalg.qr(matrix, mode="r")[0][:width]  # the same lengths, from fewer rows

        kept, loss = _trial_subset(covariance, matrix)
        for node, weight in zip(readers, taps, strict=True):
            absorbed, bias = absorb(node, moments[value], kept)
            zeroed = np.zeros_like(weight)
            zeroed[:, kept] = absorbed
            graphs.set_weights(node, zeroed.reshape(graphs.weights(node)[0].shape), bias)
        shift = logits(trial) - reference
        shift -= (likelihood * shift).sum(axis=1, keepdims=True)
        damage = (likelihood * shift**2).sum(axis=1).mean() * min(map(depths.__getitem__, layers)) / len(survey.stages)
        matrices[value] = matrix * np.sqrt(damage / max(loss, 1e-30))
    return matrices


def _trial_subset(covariance: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the channels that explain all but a small share of what the readers get, and the loss."""
    scale = np.linalg.norm(matrix, axis=0)
    scale += 1e-3 * scale.mean() + 1e-30
    order = scipy.linalg.lapack.dpstrf(covariance * np.outer(scale, scale), tol=0)[1] - 1
    explained = ((matrix[:, order] @ np.linalg.cholesky(covariance[np.ix_(order, order)])) ** 2).sum(axis=0)
    remaining = np.cumsum(explained[::-1])[::-1]
    count = int(np.clip((remaining > _TRIAL_LOSS * remaining[0]).sum(), 1, len(order) - 1))
    return np.sort(order[:count]), float(remaining[count])
