"""Order a GELU's products the way that ONNX Runtime fuses into one kernel.

    x * (0.5 * (erf(x / sqrt 2) + 1))  ->  (x * (erf(x / sqrt 2) + 1)) * 0.5

Fires on the form that PyTorch exports.
"""

import onnx_ir as ir

from fmx.graph import graphs


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Erf"):
        return False
    chain = [node]
    for op_type in ("Add", "Mul", "Mul"):
        follower = graphs.sole_consumer(chain[-1].outputs[0])
        if follower is None or not graphs.is_op(follower, op_type):
            return False
        chain.append(follower)
    halving, product = chain[2:]
    half, source = (1 - graphs.operands(after).index(before.outputs[0]) for before, after in (chain[1:3], chain[2:4]))
    factor, gated = graphs.constant(halving, half), graphs.operand(product, source)
    if factor is None or factor.size != 1 or graphs.constant(product, source) is not None:
        return False
    doubled = graphs.insert(product, "Mul", [gated, chain[1].outputs[0]], graphs.name_of(halving))
    halved = graphs.insert(product, "Mul", [doubled, halving.inputs[half]], graphs.name_of(product))
    graphs.substitute(product.outputs[0], halved)
    return True
