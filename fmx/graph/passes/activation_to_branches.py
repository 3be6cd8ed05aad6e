"""Move a Relu back to the convolutions that feed it, where INT8 and TensorRT kernels get it for free.

    Relu(MaxPool(Concat(a, b)))  ->  MaxPool(Concat(Relu(a), Relu(b)))

It undoes `activation_after_concat` and `activation_after_pool`, and fires where nothing else reads the raw values.
"""

import onnx_ir as ir

from fmx.graph import graphs


def rewrite(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Relu", "Clip") or not graphs.same_activation([node]):
        return False
    value = graphs.operand(node)
    producer = value.producer()
    if producer is None or not graphs.sole_consumer(value):
        return False
    is_repeat = graphs.same_activation([node, producer])
    if not is_repeat and (not graphs.is_op(producer, "Concat", "MaxPool") or len(producer.outputs) > 1):
        return False
    for index, source in enumerate(() if is_repeat else graphs.operands(producer)):
        if not _is_activated(source, node):
            name = f"{graphs.name_of(source.producer() or source).removesuffix('/Concat')}/{node.op_type}"
            producer.replace_input_with(index, graphs.copy_before(producer, node, source, name))
    graphs.substitute(node.outputs[0], value)
    return True


def _is_activated(value: ir.Value, activation: ir.Node) -> bool:
    producer = value.producer()
    if producer is not None and graphs.is_op(producer, "MaxPool", "Split"):
        return _is_activated(graphs.operand(producer), activation)
    return graphs.same_activation([producer, activation])
