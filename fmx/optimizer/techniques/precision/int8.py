"""INT8 Q/DQ graphs, tuned for ONNX Runtime's CPU kernels or made to TensorRT's rules."""

from collections.abc import Collection, Mapping
from itertools import permutations

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, TensorData, TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from fmx.core.card import Target
from fmx.core.machine import is_arm
from fmx.graph import graphs
from fmx.graph.operators import operator_of
from fmx.optimizer.techniques.precision.calibration import Activation, fused_output, sharing_a_range
from fmx.optimizer.techniques.precision.rounding import round_weights

Activations = Mapping[str, Activation]

# Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow. Depthwise kernels do not.
_PORTABLE_LEVELS, _FULL_LEVELS = 64, 127


def weighted_layers(model: ir.Model) -> list[ir.Node]:
    """Return the layers that INT8 can speed up. The classifier stays in float, so that the logits keep their order."""
    return [
        node
        for node in model.graph
        if (graphs.has_weights(node) or (graphs.is_op(node, "MatMul") and graphs.constant(node, 1) is not None))
        and not _ends_the_graph(node)
        and not _borders_a_layer_norm(node)
    ]


def by_sensitivity(model: ir.Model, activations: Activations, method: str) -> list[str]:
    """Rank the layers by how much of their channels' signal is lost to one shared step, worst first.

    The first layer leads anyway: every other one amplifies the noise of rounding the picture again.
    """

    def noise(value: ir.Value) -> float:
        activation = activations[graphs.name_of(value)]
        low, high = activation.range(method)
        rounding, live = ((high - low) / 255) ** 2 / 12, activation.variance[activation.variance > 0]
        return float(np.mean(rounding / (rounding + live))) if live.size else 0.0

    scores = {
        node: noise(graphs.operand(node)) + noise(fused_output(node.outputs[0])) for node in weighted_layers(model)
    }
    layers = list(scores)
    return list(map(graphs.name_of, layers[:1] + sorted(layers[1:], key=lambda node: -scores[node])))


def quantize(
    model: ir.Model, activations: Activations, method: str, keep_float: Collection[str] = (), target: Target = "cpu"
) -> ir.Model:
    model, tensorrt = model.clone(), target == "tensorrt"
    is_x86 = target in ("cpu", "openvino")
    layers = [node for node in weighted_layers(model) if node.name not in keep_float]
    overrides = {}
    for node in filter(graphs.has_weights, layers):
        is_depthwise = graphs.attribute(node, "group", 1) == len(graphs.weights(node)[0]) > 1
        is_depthwise = is_depthwise and graphs.weights(node)[0].shape[1] == 1
        _round(node, _PORTABLE_LEVELS if is_x86 and not is_depthwise else _FULL_LEVELS, activations)
        overrides[graphs.name_of(graphs.operand(node, 1))] = [{"axis": 0, "reduce_range": is_x86 and not is_depthwise}]
    nodes = layers if tensorrt else _with_followers(model, layers)
    if not nodes:
        return model
    options: dict[str, object] = {"TensorQuantOverrides": overrides}
    linear_outputs = [layer.outputs[0] for layer in layers if layer.op_type != "Conv"]
    if all(fused_output(value) is value for value in linear_outputs):
        # What follows a transformer's linear layers runs in float, so their outputs need no rounding.
        options["OpTypesToExcludeOutputQuantization"] = ["Gemm", "MatMul"]
    if tensorrt:  # it wants Q/DQ on inputs only, and fuses each output with what follows
        options |= {"ActivationSymmetric": True, "QuantizeBias": False}
        options |= {"OpTypesToExcludeOutputQuantization": ["Conv", "Gemm", "MatMul"]}
    proto = ir.to_proto(graphs.tidy(model))
    add_infer_metadata(proto)
    quantizer = QDQQuantizer(
        proto,
        per_channel=True,
        reduce_range=is_x86,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8 if tensorrt else QuantType.QUInt8,  # x86 has no fast int8-activation kernels
        tensors_range=_ranges(model, activations, method),
        nodes_to_quantize=[graphs.name_of(node) for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=list({node.op_type for node in nodes}),
        extra_options=options,
    )
    quantized = ir.from_proto(quantizer.quantize_model())
    if not tensorrt:
        _shield_float_layers(quantized)
    quantized.metadata_props.clear()
    quantized.producer_name, quantized.producer_version = model.producer_name, None
    return graphs.tidy(with_signed_activations(quantized) if target == "arm" and is_arm() else quantized)


def with_signed_activations(model: ir.Model) -> ir.Model:
    """Return a copy with the same numbers as int8, which Arm's dot product takes, and ONNX Runtime fuses only there."""
    model = model.clone()
    for graph in model.graphs():
        for value in (value for node in graph if graphs.is_op(node, "QuantizeLinear") for value in node.outputs):
            value.dtype = ir.DataType.INT8
        for name, value in graph.initializers.items():
            is_quantized = all(graphs.is_op(node, "QuantizeLinear", "DequantizeLinear") for node in value.consumers())
            if is_quantized and value.const_value is not None and value.dtype == ir.DataType.UINT8:
                signed = np.asarray(value.const_value.numpy().astype(np.int16) - 128, np.int8)
                value.const_value, value.dtype = ir.tensor(signed, name=name), ir.DataType.INT8
    return model


def _shield_float_layers(model: ir.Model) -> None:
    """ONNX Runtime quantizes a float layer between DQ and Q by itself, with one scale for all its channels.

    Doubling the input and halving the weight changes no result, and hides that pattern.
    """
    for node in list(model.graph):
        weight = graphs.constant(node, 1) if graphs.is_op(node, "Conv", "ConvTranspose", "Gemm") else None
        if weight is None or not graphs.is_op(graphs.operand(node).producer(), "DequantizeLinear"):
            continue
        if any(graphs.is_op(each, "QuantizeLinear") for each in fused_output(node.outputs[0]).consumers()):
            two = graphs.new_constant(model.graph, f"{node.name}.two", np.full(1, 2, np.float32))
            node.replace_input_with(0, graphs.insert(node, "Mul", [node.inputs[0], two], f"{node.name}/Mul"))
            node.replace_input_with(1, graphs.new_constant(model.graph, f"{node.name}.halved", weight / 2))


def _ends_the_graph(node: ir.Node) -> bool:
    readers = node.outputs[0].consumers()
    ahead = (not graphs.is_op(each, "Conv", "Gemm", "MatMul") and _ends_the_graph(each) for each in readers)
    return node.op_type != "Conv" and all(ahead)


def _borders_a_layer_norm(node: ir.Node) -> bool:
    """A ConvNeXt's convolutions are a small part of its work, and read and write a stream with a few huge channels."""
    transposes = [each for each in (*node.predecessors(), *node.successors()) if graphs.is_op(each, "Transpose")]
    beyond = (other for each in transposes for other in (*each.predecessors(), *each.successors()))
    return node.op_type == "Conv" and any(graphs.is_op(each, "LayerNormalization") for each in beyond)


def _round(node: ir.Node, levels: int, activations: Activations) -> None:
    """Round the weights, and take the error's average effect out of the bias."""
    weight, bias = graphs.weights(node)
    source, groups = activations[graphs.name_of(graphs.operand(node))], graphs.attribute(node, "group", 1)
    covariance = source.covariance
    fits = covariance is not None and len(covariance) == weight.shape[1]
    rounded = round_weights(weight, levels, covariance if fits else None)
    error = (rounded - weight).reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(axis=3)
    shift = np.einsum("goc,gc->go", error, np.broadcast_to(source.mean, groups * weight.shape[1]).reshape(groups, -1))
    graphs.set_weights(node, rounded, bias - shift.ravel())


def _with_followers(model: ir.Model, layers: list[ir.Node]) -> list[ir.Node]:
    """Add the nodes that have INT8 kernels and whose inputs are all INT8 already."""
    chosen = dict.fromkeys(layers)
    for node in model.graph:
        inputs = graphs.operands(node) if graphs.is_op(node, "Concat", "Add") else node.inputs[:1]
        is_fed = all(value is not None and value.producer() in chosen for value in inputs)
        is_head = graphs.is_op(node, "GlobalAveragePool") and _ends_the_graph(node)
        if operator_of(node).int8 and is_fed and not is_head:
            chosen[node] = None
    return list(chosen)


def _own_ranges(model: ir.Model, activations: Activations, method: str) -> dict[str, tuple[float, float]]:
    """In Relu(a + b), every a below minus the largest b gives zero, so no steps are spent there."""
    ranges = {name: activation.range(method) for name, activation in activations.items()}
    for node in model.graph:
        if graphs.is_op(node, "Add") and graphs.is_op(graphs.sole_consumer(node.outputs[0]), "Relu"):
            for term, other in permutations(graphs.operands(node)):
                if graphs.sole_consumer(term) and term.name in ranges and other.name in ranges:
                    low, high = ranges[term.name]
                    ranges[term.name] = max(low, -ranges[other.name][1]), high
    return ranges


def _ranges(model: ir.Model, activations: Activations, method: str) -> TensorsData:
    own = _own_ranges(model, activations, method)
    ranges: dict[str | None, TensorData] = {}
    for names in sharing_a_range(model, activations):
        lows, highs = zip(*(own[name] for name in names), strict=True)
        ranges |= dict.fromkeys(names, TensorData(lowest=np.float32(min(lows)), highest=np.float32(max(highs))))
    for node in model.graph:
        if (name := fused_output(node.outputs[0]).name) in ranges:
            ranges[node.outputs[0].name] = ranges[name]
    return TensorsData(CalibrationMethod.MinMax, ranges)
