"""Merge 1x1 convolutions that read the same value into one convolution and a Split.

    Conv(x, A), Conv(x, B)  ->  Split(Conv(x, [A; B]))

Fires where two or more have the same strides and padding, no groups and constant weights. One kernel launch
replaces several, but on a CPU the Split breaks ONNX Runtime's blocked FP32 layout.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline


def rewrite(node: ir.Node) -> bool:
    if not _is_pointwise(node):
        return False
    graph, source = node.graph, graphs.operand(node)
    assert graph is not None
    readers = {use.node for use in source.uses() if use.idx == 0 and _is_pointwise(use.node)}
    if len(readers) < 2:
        return False
    if not graphs.has_weights(node) or graphs.attribute(node, "group", 1) != 1:
        raise Decline("a sibling is grouped, or its weights are computed")
    siblings = [other for other in graph if other in readers and _settings(other) == _settings(node)]
    if len(siblings) < 2:
        raise Decline("siblings differ in stride or padding")

    kernels, biases = zip(*map(graphs.weights, siblings), strict=True)
    names = [graphs.name_of(sibling) for sibling in siblings]
    scope = names[0].rpartition(".")[0]
    name = (f"{scope}." if scope else "") + "+".join(each.removeprefix(f"{scope}.") for each in names)
    merged = ir.node("Conv", [source], dict(node.attributes), name=name)
    merged.outputs[0].name = f"{name}:out"
    widths = graphs.new_constant(graph, f"{name}.widths", np.array([len(bias) for bias in biases], np.int64))
    split = ir.node("Split", [merged.outputs[0], widths], {"axis": 1}, num_outputs=len(siblings), name=f"{name}/Split")
    siblings[0].prepend([merged, split])
    graphs.set_weights(merged, np.concatenate(kernels), np.concatenate(biases))
    for sibling, part in zip(siblings, split.outputs, strict=True):
        graphs.substitute(sibling.outputs[0], part)
    graph.remove(siblings, safe=True)
    return True


def _is_pointwise(node: ir.Node) -> bool:
    shape = graphs.operand(node, 1).shape if graphs.is_op(node, "Conv") else None
    return shape is not None and tuple(shape[2:]) == (1, 1)


def _settings(node: ir.Node) -> object:
    defaults = {"strides": (1, 1), "pads": (0, 0, 0, 0), "group": 1}
    return graphs.has_weights(node), [graphs.attribute(node, *item) for item in defaults.items()]
