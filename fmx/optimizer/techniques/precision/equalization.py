"""Scaling up the quiet channels of each activation, which would otherwise use few of the steps that they share.

    Conv(Relu(Conv(x, W)), V)  =  Conv(Relu(Conv(x, sW)), V / s)    for any s > 0 per channel

A channel is scaled only if everything between the layers that write it and those that read it commutes with that.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import ChannelMap, has_channel_parameters, is_dense, is_flatten, map_channels
from fmx.graph.operators import operator_of
from fmx.optimizer.techniques.precision.calibration import Activation, sharing_a_range

# The power of its headroom that a channel is scaled by, and the most headroom: a silent channel may not always be.
# Going all the way would move the whole imbalance into a dense reader's weights. Tuned on GoogLeNets and ResNets.
_BEFORE_DENSE = 0.6, 30
_BEFORE_DEPTHWISE = 0.85, 1000  # its weights have a scale for each channel; tuned on DenseNet and MobileNetV4


def equalized(model: ir.Model, activations: Mapping[str, Activation]) -> ir.Model:
    """Return a copy that gives the same outputs."""
    model = model.clone()
    channels = map_channels(model, through_depthwise=False)
    mixed = {group for name in channels.readers for group in channels.layouts[name]}
    by_group = {}
    for group, room in _headroom(model, channels, activations).items():
        strength, most = _BEFORE_DENSE if group in mixed else _BEFORE_DEPTHWISE
        by_group[group] = np.minimum(room, most) ** strength

    def scales(value: ir.Value) -> np.ndarray:
        groups = channels.layouts[graphs.name_of(value)]
        return np.concatenate([by_group.get(group, np.ones(channels.widths[group])) for group in groups])

    for node in filter(graphs.has_weights, model.graph):
        source = graphs.operand(node)
        if source.name not in channels.layouts:
            continue
        (weight, bias), read, written = graphs.weights(node), scales(source), scales(node.outputs[0])
        weight = (weight.T * written).T
        if has_channel_parameters(node):
            weight = (weight.T / read).T
        elif is_dense(node) and source.name in channels.readers:
            weight = (weight.reshape(len(weight), len(read), -1) / read[:, None]).reshape(weight.shape)
        graphs.set_weights(node, weight, bias * written)
    return graphs.tidy(model)


def _headroom(model: ir.Model, channels: ChannelMap, activations: Mapping[str, Activation]) -> dict[int, np.ndarray]:
    """Return how many times each channel could grow before it left the range of a value that it is part of."""
    headroom = {group: np.full(channels.widths[group], np.inf) for group in _scalable(model, channels)}
    for names in sharing_a_range(model, activations):
        peak = max(activations[name].peak for name in names) + 1e-30
        for name in names:
            own_peaks = activations[name].channel_peaks + 1e-30
            for group, start in channels.offsets(name) if len(own_peaks) == channels.width(name) else ():
                if group in headroom:
                    room = peak / own_peaks[start : start + channels.widths[group]]
                    headroom[group] = np.minimum(headroom[group], room)
    return headroom


def _scalable(model: ir.Model, channels: ChannelMap) -> set[int]:
    groups = set(channels.prunable)
    for node in model.graph:
        passes_scale_on = operator_of(node).commutes_with_scaling or is_flatten(node) or channels.is_sum(node)
        if not (graphs.has_weights(node) or passes_scale_on):
            groups -= set(channels.layouts[graphs.name_of(node.outputs[0])])
    return groups
