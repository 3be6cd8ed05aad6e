"""Mixing the channels that meet no activation, as in a MobileNet's residual stream, so that a few carry what matters.

    Conv(Conv(x, W), V)  =  Conv(Conv(x, TW), V / T)    for any invertible T

Removing the least of the mixed channels then costs about half the error that removing any of the original ones would.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import ChannelMap, is_dense, is_flatten, map_channels
from fmx.optimizer.techniques.pruning.surgery import Spread


class Rotation:
    """Channels become uncorrelated, both in their values and in their effect on the logits."""

    def __init__(
        self, model: ir.Model, whole: ir.Model, moments: Mapping[str, Spread], matrices: Mapping[str, np.ndarray]
    ) -> None:
        """It suits both the model and `whole`, which is that one before any branches were dropped."""
        self._mixes: dict[str, np.ndarray] = {}  # by value
        in_whole = _linear_streams(whole)
        for stream in _linear_streams(model):
            wider, read = next((each for each in in_whole if each & stream), None), sorted(stream & moments.keys())
            if wider and read:
                root = np.linalg.cholesky(sum(moments[name].covariance for name in read) / len(read))
                effects = np.concatenate([matrices[name] @ root for name in read])
                axes = np.linalg.eigh(effects.T @ effects).eigenvectors
                self._mixes |= dict.fromkeys(stream | wider, axes.T @ np.linalg.inv(root))

    def graph(self, model: ir.Model) -> ir.Model:
        """Return a copy that gives the same outputs."""
        model = model.clone()
        for node in filter(is_dense, model.graph):
            if (mix := self._mixes.get(graphs.name_of(graphs.operand(node)))) is not None:
                weight, bias = graphs.weights(node)
                taps = np.linalg.inv(mix).T @ weight.reshape(len(weight), len(mix), -1)
                graphs.set_weights(node, taps.reshape(weight.shape), bias)
            if (mix := self._mixes.get(graphs.name_of(node.outputs[0]))) is not None:
                weight, bias = graphs.weights(node)
                graphs.set_weights(node, np.tensordot(mix, weight, 1), mix @ bias)
        return graphs.tidy(model)

    def moments(self, moments: Mapping[str, Spread]) -> dict[str, Spread]:
        return dict(moments) | {
            name: Spread(mix @ moments[name].mean, mix @ moments[name].covariance @ mix.T)
            for name, mix in self._mixes.items()
            if name in moments
        }

    def matrices(self, matrices: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(matrices) | {
            name: matrices[name] @ np.linalg.inv(mix) for name, mix in self._mixes.items() if name in matrices
        }


def _linear_streams(model: ir.Model) -> list[set[str]]:
    """Return the values of each group of channels that is only ever added up and averaged."""
    channels = map_channels(model)
    streams = {group: set[str]() for group in channels.prunable}
    for node in model.graph:
        for group in streams.keys() & channels.layouts[name := graphs.name_of(node.outputs[0])]:
            if _is_linear(node, channels):
                streams[group].add(name)
            else:
                del streams[group]
    return list(streams.values())


def _is_linear(node: ir.Node, channels: ChannelMap) -> bool:
    is_average = graphs.is_op(node, "AveragePool", "GlobalAveragePool")
    return is_dense(node) or channels.is_sum(node) or is_flatten(node) or is_average
