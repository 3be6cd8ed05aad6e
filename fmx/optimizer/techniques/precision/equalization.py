"""Scaling up the quiet channels of each activation, which would otherwise use few of the steps that they share.

    Conv(Relu(Conv(x, W)), V)  =  Conv(Relu(Conv(x, sW)), V / s)    for any s > 0 per channel

A channel is scaled only if everything between the layers that write it and those that read it commutes with that.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import ChannelMap, is_dense, is_flatten, map_channels
from fmx.graph.operators import operator_of
from fmx.optimizer.techniques.precision.calibration import Activation

# Both were tuned on the GoogLeNets and on timm's ResNets.
_STRENGTH = 0.6  # going all the way would move the whole imbalance into the readers' weights
_MAX_HEADROOM = 30  # a channel that was silent in calibration may not always be


def equalized(model: ir.Model, activations: Mapping[str, Activation]) -> ir.Model:
    """Return a copy that gives the same outputs."""
    model = model.clone()
    channels = map_channels(model)
    headroom = {group: np.full(channels.widths[group], _MAX_HEADROOM, float) for group in _scalable(model, channels)}
    for node in model.graph:
        name = graphs.name_of(node.outputs[0])
        if name not in activations or graphs.is_op(graphs.sole_consumer(node.outputs[0]), "Concat"):
            continue
        peak, own_peaks = activations[name].peak + 1e-30, activations[name].channel_peaks + 1e-30
        for group, start in channels.offsets(name) if len(own_peaks) == channels.width(name) else ():
            if group in headroom:
                headroom[group] = np.minimum(headroom[group], peak / own_peaks[start : start + channels.widths[group]])

    def scales(value: ir.Value) -> np.ndarray:
        groups = channels.layouts[graphs.name_of(value)]
        return np.concatenate([headroom.get(group, np.ones(channels.widths[group])) for group in groups]) ** _STRENGTH

    for node in filter(graphs.has_weights, model.graph):
        source = graphs.operand(node)
        if source.name not in channels.layouts:
            continue
        (weight, bias), read, written = graphs.weights(node), scales(source), scales(node.outputs[0])
        if is_dense(node):  # a depthwise layer passes its input's scales on
            weight = (weight.T * written).T
            if source.name in channels.readers:
                weight = (weight.reshape(len(weight), len(read), -1) / read[:, None]).reshape(weight.shape)
        graphs.set_weights(node, weight, bias * written)
    return graphs.tidy(model)


def _scalable(model: ir.Model, channels: ChannelMap) -> set[int]:
    groups = set(channels.prunable)
    for node in model.graph:
        passes_scale_on = operator_of(node).commutes_with_scaling or is_flatten(node) or channels.is_sum(node)
        if not (graphs.has_weights(node) or passes_scale_on):
            groups -= set(channels.layouts[graphs.name_of(node.outputs[0])])
    return groups
