"""Writing a transformer's blocks with as little copying as they need and, if asked, with fewer and fewer tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline
from fmx.graph.probe import Probe
from fmx.graph.transformers.reading import Attention, Linear, Perceptron, read_encoder

_TOLERANCE = 1e-3  # of the largest logit
_SHARPNESS = 200.0  # of the softmax by which a token picks the likest survivor; likeness runs from -1 to 1
_LEAST_SHARE = 1e-15  # that softmax gives denormal numbers, which Intel's processors are very slow to multiply
_MOST_CLASS_TOKENS = 8  # with any registers


def lean(model: ir.Model, tokens_first: bool = False) -> ir.Model:
    """Return a copy that gives the same logits. Raises Decline where the blocks are not of the usual kind."""
    result = with_merged_tokens(model, {}, tokens_first)
    noise = np.random.default_rng(0).normal(size=(2, *graphs.sizes(model.graph.inputs[0]))).astype(np.float32)
    (expected,), (actual,) = (Probe(each, list(each.graph.outputs))(noise).values() for each in (model, result))
    if not np.abs(actual - expected).max() <= _TOLERANCE * np.abs(expected).max():
        raise Decline("its blocks do more than plain attention")
    return result


def with_merged_tokens(model: ir.Model, shares: Mapping[float, float], tokens_first: bool = False) -> ir.Model:
    """`shares` says at which share of the depth to merge, and what share of the patches is then left.

    With `tokens_first`, attention has its tokens before its pictures: ONNX Runtime then reads each head in place.
    """
    model = model.clone()
    encoder = read_encoder(model)
    readers, depth = list(encoder.end.uses()), len(encoder.blocks)
    tokens = _Tokens(encoder.start, readers[0].node, _leading_tokens(model, encoder.start), tokens_first)
    counts = {int(place * depth): max(1, round(share * tokens.patches)) for place, share in shares.items()}
    for number, (attention, perceptron) in enumerate(encoder.blocks):
        is_last = number == depth - 1
        weights = tokens.attend(attention, first_only=is_last and _is_first_token_alone(encoder.end))
        if not is_last and counts.get(number, tokens.patches) < tokens.patches:
            tokens.merge(counts[number], weights, perceptron.norm)
        tokens.perceive(perceptron)
    for use in readers:
        use.node.replace_input_with(use.idx, tokens.value)
    graphs.forget_shapes(model)
    return graphs.tidy(model)


def _leading_tokens(model: ir.Model, start: ir.Value) -> int:
    """Count those that stand for no patch, such as the class token."""
    stem = next((node for node in model.graph if graphs.is_op(node, "Conv")), None)
    extra = graphs.sizes(start)[0] - int(np.prod(graphs.sizes(stem.outputs[0])[1:])) if stem else 1
    return extra if 0 <= extra <= _MOST_CLASS_TOKENS else 1


def _is_first_token_alone(tokens: ir.Value) -> bool:
    """Say whether no other token is ever read."""
    reader = graphs.sole_consumer(tokens)
    if reader and graphs.is_op(reader, "LayerNormalization") and graphs.attribute(reader, "axis", -1) in (-1, 2):
        return _is_first_token_alone(reader.outputs[0])
    is_pick = reader and graphs.is_op(reader, "Gather") and graphs.attribute(reader, "axis") == 1
    index = graphs.constant(reader, 1) if reader and is_pick else None
    return index is not None and np.array_equal(index, 0)


class _Tokens:
    """The residual stream, as the new nodes leave it."""

    def __init__(self, start: ir.Value, before: ir.Node, leading: int, tokens_first: bool) -> None:
        self.value, self._before, self._leading, self._tokens_first = start, before, leading, tokens_first
        self._count, self._channels = graphs.sizes(start)
        self._sizes: ir.Value | None = None  # how many patches each token stands for, as a column
        self._log_sizes: ir.Value | None = None
        self._name = ""

    @property
    def patches(self) -> int:
        return self._count - self._leading

    def attend(self, block: Attention, first_only: bool) -> ir.Value:
        """Return the attention's weights."""
        self._name = graphs.name_of(block.norm)
        normalised = self._normalised(block.norm, self.value)
        ordered = self._add("Transpose", normalised, perm=(1, 0, 2)) if self._tokens_first else normalised
        rows = asking = self._reshaped(ordered, -1, self._channels)
        heard = self._count

        def by_head(layer: Linear, source: ir.Value, count: int, name: str, tokens_last: bool = False) -> ir.Value:
            pictures, tokens, heads, depth = (1, 0, 2, 3) if self._tokens_first else (0, 1, 2, 3)
            shape = (count, -1) if self._tokens_first else (-1, count)
            product = self._linear(layer, source, name)
            split = self._reshaped(product, *shape, block.heads, len(layer.weight) // block.heads)
            order = (pictures, heads, depth, tokens) if tokens_last else (pictures, heads, tokens, depth)
            return self._add("Transpose", split, perm=order)

        if first_only:
            asking = self._reshaped(self._slice(normalised, 0, 1), -1, self._channels)
            self.value, self._count = self._slice(self.value, 0, 1), 1
        query = by_head(block.query, asking, self._count, "query")
        scores = self._add("MatMul", query, by_head(block.key, rows, heard, "key", tokens_last=True))
        if self._log_sizes:  # a token counts for as many as it stands for
            scores = self._add("Add", scores, self._log_sizes)
        weights = self._add("Softmax", scores, axis=-1)
        mixed = self._add("MatMul", weights, by_head(block.value, rows, heard, "value"))
        mixed = self._reshaped(self._add("Transpose", mixed, perm=(0, 2, 1, 3)), -1, len(block.value.weight))
        self._join(self._linear(block.output, mixed, "output"))
        return weights

    def perceive(self, block: Perceptron) -> None:
        self._name = graphs.name_of(block.norm)
        rows = self._reshaped(self._normalised(block.norm, self.value), -1, self._channels)
        hidden = self._linear(Linear(*graphs.weights(block.hidden)), rows, "hidden")
        copies: dict[ir.Value | None, ir.Value] = {block.hidden.outputs[0]: hidden}
        for node in block.activation:
            hidden = self._add(node.op_type, *(copies.get(each, each) for each in node.inputs), **node.attributes)
            copies[node.outputs[0]] = hidden
        self._join(self._linear(block.output, hidden, "output"))

    def merge(self, count: int, weights: ir.Value, norm: ir.Node) -> None:
        """Keep the patches that get much attention and are unlike any that get more. The rest join their likest."""
        self._name, add, end = f"{self._name}/merge", self._add, np.iinfo(np.int32).max
        patches = self._slice(self.value, self._leading, end)
        looks = add("LpNormalization", self._normalised(norm, patches), axis=-1, p=2)
        likeness = add("MatMul", looks, add("Transpose", looks, perm=(0, 2, 1)))
        received = self._reshaped(add("ReduceMean", weights, np.array([1, 2]), keepdims=0), 0, -1, 1)
        column = self._slice(received, self._leading, end)
        # Min is far quicker than Where. This is -1 for a token against itself, and under that against a lesser one.
        steep = add("Mul", column, np.float32(1e6))
        gets_more = add("Sub", self._reshaped(steep, 0, 1, -1), add("Add", steep, np.float32(1)))
        nearest = add("ReduceMax", add("Min", likeness, gets_more), np.array([2]))
        worth = add("Mul", add("Sub", np.float32(1), nearest), column)
        best = ir.node("TopK", [worth, self._constant(np.array([count]))], {"axis": 1}, num_outputs=2, name=self._name)
        self._before.prepend(best)
        survivors = add("GatherND", likeness, best.outputs[1], batch_dims=1)
        members = add("Softmax", add("Mul", survivors, np.float32(_SHARPNESS)), axis=1)
        members = add("Add", members, np.float32(_LEAST_SHARE))
        if self._sizes:
            members = add("Mul", members, self._reshaped(self._sizes, 0, 1, -1))
        self._sizes = add("ReduceSum", members, np.array([2]))
        merged = add("Div", add("MatMul", members, patches), self._sizes)
        self.value = add("Concat", self._slice(self.value, 0, self._leading), merged, axis=1)
        logs = self._reshaped(add("Log", self._sizes), 0, 1, 1, count)
        self._log_sizes = add("Pad", logs, np.array([0, 0, 0, self._leading, 0, 0, 0, 0]))
        self._count = self._leading + count

    def _join(self, rows: ir.Value) -> None:
        self.value = self._add("Add", self.value, self._reshaped(rows, -1, self._count, self._channels))

    def _normalised(self, norm: ir.Node, tokens: ir.Value) -> ir.Value:
        return self._add(norm.op_type, tokens, *norm.inputs[1:], **norm.attributes)

    def _linear(self, layer: Linear, rows: ir.Value, name: str) -> ir.Value:
        inputs = [rows, self._constant(layer.weight), self._constant(layer.bias)]
        return graphs.insert(self._before, "Gemm", inputs, f"{self._name}/{name}", transB=1)

    def _reshaped(self, value: ir.Value, *shape: int) -> ir.Value:
        return self._add("Reshape", value, np.array(shape))

    def _slice(self, tokens: ir.Value, start: int, end: int) -> ir.Value:
        return self._add("Slice", tokens, np.array([start]), np.array([end]), np.array([1]))

    def _add(self, op_type: str, *inputs: ir.Value | np.ndarray | np.generic | None, **attributes: Any) -> ir.Value:
        values = [self._constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in inputs]
        return graphs.insert(self._before, op_type, values, f"{self._name}/{op_type}", **attributes)

    def _constant(self, array: np.ndarray | np.generic) -> ir.Value:
        assert self._before.graph is not None
        return graphs.new_constant(self._before.graph, f"{self._name}/constant", np.asarray(array))
