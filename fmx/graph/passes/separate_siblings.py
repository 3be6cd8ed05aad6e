"""Undo `merge_siblings`, so that each branch can be pruned and quantized on its own.

    Split(Conv(x, [A; B]))  ->  Conv(x, A), Conv(x, B)

Fires on a channel Split of an ungrouped convolution, with or without an activation between them.
"""

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Split") or not graphs.on_channels(node):
        return False
    value = graphs.operand(node)
    activation = value.producer() if graphs.same_activation([value.producer()]) else None
    source = graphs.operand(activation) if activation else value
    conv, widths = source.producer(), graphs.constant(node, 1)
    if conv is None or widths is None or not (graphs.sole_consumer(value) and graphs.sole_consumer(source)):
        return False
    if not graphs.is_op(conv, "Conv") or not graphs.has_weights(conv) or graphs.attribute(conv, "group", 1) != 1:
        return False

    scope, dot, merged = graphs.name_of(conv).rpartition(".")
    names = merged.split("+") if merged.count("+") == len(widths) - 1 else [f"{merged}#{n}" for n in range(len(widths))]
    kernels, biases = (np.split(array, np.cumsum(widths)[:-1]) for array in graphs.weights(conv))
    for name, kernel, bias, old in zip(names, kernels, biases, node.outputs, strict=True):
        new = graphs.copy_before(node, conv, graphs.operand(conv), scope + dot + name)
        branch = new.producer()
        assert branch is not None
        graphs.set_weights(branch, kernel, bias)
        if activation:
            new = graphs.copy_before(node, activation, new, f"{branch.name}/{activation.op_type}")
        graphs.substitute(old, new)
    return True
