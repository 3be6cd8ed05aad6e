"""Fires where attention has a mask that hides nothing, as transformers exports it, and removes that mask.

The guard against a wholly masked row, Where(IsNaN(p), 0, p), goes with it.
"""

import onnx_ir as ir

from fmx.graph import graphs


def rewrite(node: ir.Node) -> bool:
    masking = graphs.operand(node).producer() if graphs.is_op(node, "Softmax") else None
    if masking is None or not graphs.is_op(masking, "Add") or not _hides_nothing(graphs.operand(masking, 1).producer()):
        return False
    node.replace_input_with(0, masking.inputs[0])
    for reader in node.outputs[0].consumers():
        if graphs.is_op(reader, "Where") and graphs.is_op(graphs.operand(reader).producer(), "IsNaN"):
            reader.outputs[0].replace_all_uses_with(node.outputs[0])
    return True


def _hides_nothing(mask: ir.Node | None) -> bool:
    spread = graphs.operand(mask).producer() if mask and graphs.is_op(mask, "Where") else None
    if mask is None or spread is None or not graphs.is_op(spread, "Expand"):
        return False
    is_seen, when_seen = graphs.constant(spread, 0), graphs.constant(mask, 1)
    return is_seen is not None and when_seen is not None and bool(is_seen.all()) and not when_seen.any()
