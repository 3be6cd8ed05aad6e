"""Replacing a swish with a hard swish, which ONNX Runtime fuses into the convolution before it.

    swish(x)  ~  scale * HardSwish(slope * (x + shift)) + offset

The four numbers are each channel's own. The layers before and after take them into their weights.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.channels import is_flatten


class Swish(NamedTuple):
    layer: ir.Node
    output: ir.Value
    readers: list[ir.Node]

    @property
    def takes_offset(self) -> bool:
        """A gate would scale the offset anew for each picture, which no bias can match."""
        return set(self.output.consumers()) == set(self.readers)


class HardSwish(NamedTuple):
    slope: np.ndarray
    shift: np.ndarray
    scale: np.ndarray
    offset: np.ndarray


def swishes(model: ir.Model) -> dict[str, Swish]:
    """Return those that can be replaced, by the name of the convolution that each follows."""
    found = {}
    for layer in model.graph:
        output = _swish_of(layer.outputs[0]) if graphs.is_op(layer, "Conv") and graphs.has_weights(layer) else None
        if output is not None and (readers := _readers(output)):
            found[graphs.name_of(layer)] = Swish(layer, output, readers)
    return found


def hardened(model: ir.Model, fits: Mapping[str, HardSwish]) -> ir.Model:
    """Return a copy with the named swishes replaced."""
    model = model.clone()
    found = swishes(model)
    for name, fit in fits.items():
        layer, output, readers = found[name]
        weight, bias = graphs.weights(layer)
        graphs.set_weights(layer, (weight.T * fit.slope).T, (bias + fit.shift) * fit.slope)
        for reader in readers:
            _take_in(reader, fit)
        product = output.producer()
        assert product is not None
        graphs.substitute(output, graphs.insert(product, "HardSwish", layer.outputs, f"{name}/HardSwish"))
    return graphs.tidy(model)


def _take_in(reader: ir.Node, fit: HardSwish) -> None:
    (weight, bias), groups = graphs.weights(reader), graphs.attribute(reader, "group", 1)
    taps = weight.reshape(groups, len(weight) // groups, len(fit.scale) // groups, -1)
    scale, offset = (each.reshape(groups, 1, -1, 1) for each in (fit.scale, fit.offset))
    graphs.set_weights(reader, (taps * scale).reshape(weight.shape), bias + (taps * offset).sum(axis=(2, 3)).ravel())


def _swish_of(source: ir.Value) -> ir.Value | None:
    sigmoid = next((node for node in source.consumers() if graphs.is_op(node, "Sigmoid")), None)
    product = sigmoid and graphs.sole_consumer(sigmoid.outputs[0])
    if product and graphs.is_op(product, "Mul") and set(source.consumers()) == {sigmoid, product}:
        return product.outputs[0]
    return None


def _readers(value: ir.Value) -> list[ir.Node]:
    """Return the layers that a scale on each channel would reach, or none if it would reach anything else."""
    readers = []
    for node in value.consumers():
        if graphs.has_weights(node):
            readers.append(node)
        elif _passes_scales_on(node, value) and (later := _readers(node.outputs[0])):
            readers += later
        else:
            return []
    return [] if value.is_graph_output() else readers


def _passes_scales_on(node: ir.Node, value: ir.Value) -> bool:
    if graphs.is_op(node, "Mul"):
        others = (each.producer() for each in graphs.operands(node) if each is not value)
        return any(graphs.is_op(each, "Sigmoid", "HardSigmoid") for each in others)
    return is_flatten(node) or graphs.is_op(node, "AveragePool", "GlobalAveragePool")
