"""Making a network work at a smaller size, behind the same input."""

import math

import numpy as np
import onnx_ir as ir
from PIL import Image

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline
from fmx.graph.probe import Probe

Size = tuple[int, int]

RESIZE_NAME = "shrink"

_MOST_CLASS_TOKENS = 8  # with any registers
_WIDEST_FOLDED_KERNEL = 3  # stretching a larger one costs more than resizing does


def size_step(model: ir.Model) -> int:
    """Return what a working size must be a multiple of: a transformer's patch, or what keeps a stem's sizes even."""
    stem = next((node for node in model.graph if graphs.is_op(node, "Conv") and graphs.has_weights(node)), None)
    return max(4, int(graphs.window(stem)[1].max())) if stem else 4


def scaled_size(model: ir.Model, scale: float) -> Size:
    step, (height, width) = size_step(model), graphs.sizes(model.graph.inputs[0])[1:]
    return step * round(height * scale / step), step * round(width * scale / step)


def spelt(size: Size) -> str:
    return f"{size[0]} px" if size[0] == size[1] else f"{size[0]}x{size[1]} px"


def shrunk(model: ir.Model, size: Size, centre: Size | None = None, fold: bool = False) -> ir.Model:
    """Return a copy with the same input. Raises Decline where the size is built into the weights or the graph.

    It sees only the `centre` of a picture, if one is given. With `fold`, its first layer does the resizing if it can.
    """
    model = model.clone()
    graph, source = model.graph, model.graph.inputs[0]
    channels, height, width = graphs.sizes(source)
    old_size, readers = (height, width), list(source.uses())
    _drop_row_averages(model)
    _unfold_to_any_size(model)
    _fit_tokens(model, old_size, size)
    seen = _cropped(graph, source, centre) if centre else source
    is_folded = fold and len(readers) == 1 and _stretch(readers[0].node, centre or old_size, size)
    smaller = seen if is_folded else _resized(readers[0].node, seen, centre or old_size, size)
    for use in readers:
        use.node.replace_input_with(use.idx, smaller)
    graphs.forget_shapes(model)
    try:
        Probe(graphs.tidy(model), list(graph.outputs))(np.zeros((2, channels, *old_size), np.float32))
    except Exception as error:  # from shape inference or ONNX Runtime
        raise Decline("the network takes only one size") from error
    return model


def _cropped(graph: ir.Graph, source: ir.Value, centre: Size) -> ir.Value:
    starts = (np.array(graphs.sizes(source)[1:]) - centre) // 2
    bounds = (graphs.new_constant(graph, "crop.bounds", each) for each in (starts, starts + centre, np.array([2, 3])))
    return graphs.insert(graph[0], "Slice", [source, *bounds], "crop")


def _resized(reader: ir.Node, source: ir.Value, old_size: Size, size: Size) -> ir.Value:
    assert reader.graph is not None
    # Sizes are rounded down, so a scale must not fall just short.
    scales = np.array([1, 1, *(np.add(size, 1e-3) / old_size)], np.float32)
    inputs = [source, None, graphs.new_constant(reader.graph, "shrink.scales", scales)]
    return graphs.insert(reader, "Resize", inputs, RESIZE_NAME, mode="linear")


def _stretch(stem: ir.Node, old_size: Size, size: Size) -> bool:
    """Spread each tap of a convolution over the pixels that resizing would average, if its stride stays whole."""
    if not graphs.is_op(stem, "Conv") or not graphs.has_weights(stem):
        return False
    kernel, strides, gaps, pads = graphs.window(stem)
    if kernel.max() > _WIDEST_FOLDED_KERNEL or gaps.max() > 1 or (strides * old_size % size).any():
        return False
    shares, begin = [], []
    for taps, pad, ratio in zip(kernel, pads, np.divide(old_size, size), strict=False):
        edges = (np.arange(taps + 1) - pad) * ratio
        pixels = np.arange(math.floor(edges[0]), math.ceil(edges[-1]))
        shares.append(np.diff(edges[:, None].clip(pixels, pixels + 1), axis=0) / ratio)
        begin.append(-pixels[0])
    weight, bias = graphs.weights(stem)
    weight = np.einsum("ocyx,ya,xb->ocab", weight, *shares)
    out_size = (size + pads[:2] + pads[2:] - kernel) // strides + 1
    kernel, strides = np.array(weight.shape[2:]), strides * old_size // size
    end = graphs.overhang(np.array(old_size), out_size, kernel, strides, gaps, np.array(begin)).clip(0)
    graphs.set_weights(stem, weight, bias)
    graphs.set_integers(stem, kernel_shape=kernel, strides=strides, pads=[*begin, *end])
    return True


def _drop_row_averages(model: ir.Model) -> None:
    """`global_pooling` writes a large picture's width into these. A smaller picture can do without them."""
    for node in model.graph:
        is_global = graphs.is_op(graphs.sole_consumer(node.outputs[0]), "GlobalAveragePool")
        if graphs.is_op(node, "AveragePool") and is_global and graphs.sizes(node.outputs[0])[2:] == (1,):
            node.outputs[0].replace_all_uses_with(graphs.operand(node))


def _unfold_to_any_size(model: ir.Model) -> None:
    """A ConvNeXt folds positions into rows for its linear layers, and its exporter writes their number in."""
    folded = None
    for node in [each for each in model.graph if graphs.is_op(each, "Reshape")]:
        before, after = graphs.sizes(graphs.operand(node)), graphs.sizes(node.outputs[0])
        if len(before) == 3 and after == before[2:]:
            folded = graphs.operand(node)
        elif folded and after == graphs.sizes(folded) and before == after[2:]:
            node.replace_input_with(1, graphs.insert(node, "Shape", [folded], f"{node.name}/Shape"))


def _fit_tokens(model: ir.Model, old_size: Size, size: Size) -> None:
    """Interpolate a transformer's position embeddings, and write the new number of tokens into its shapes."""
    patch = size_step(model)
    old_grid, grid = ((each[0] // patch, each[1] // patch) for each in (old_size, size))
    patches, counts = math.prod(old_grid), {}
    for node, index, array in _constants(model, "Add"):
        if array.ndim == 3 and len(array) == 1 and 0 <= (extra := array.shape[1] - patches) <= _MOST_CLASS_TOKENS:
            by_patch = array[0, extra:].reshape(*old_grid, -1)
            rows, columns = (_interpolation(before, after) for before, after in zip(old_grid, grid, strict=True))
            resampled = np.einsum("ay,bx,yxc->abc", rows, columns, by_patch, optimize=True).reshape(
                1, -1, array.shape[2]
            )
            positions = np.concatenate([array[:, :extra], resampled], axis=1)
            node.replace_input_with(index, graphs.new_constant(model.graph, f"{node.name}.positions", positions))
            counts = {
                patches + more: math.prod(grid) + more
                for more in range(_MOST_CLASS_TOKENS + 1)
                if more <= max(2, extra)
            }
    for node, index, array in _constants(model, "Reshape", "Expand", "Concat") if counts else ():
        if array.dtype == np.int64 and array.ndim == 1 and counts.keys() & set(array.tolist()):
            shape = np.array([counts.get(each, each) for each in array.tolist()], np.int64)
            node.replace_input_with(index, graphs.new_constant(model.graph, f"{node.name}.shape", shape))


def _constants(model: ir.Model, *op_types: str) -> list[tuple[ir.Node, int, np.ndarray]]:
    nodes = [node for node in model.graph if graphs.is_op(node, *op_types)]
    arrays = [(node, index, graphs.constant(node, index)) for node in nodes for index in range(len(node.inputs))]
    return [(node, index, array) for node, index, array in arrays if array is not None]


def _interpolation(before: int, after: int) -> np.ndarray:
    """Return the matrix that resamples one axis."""
    return np.asarray(
        Image.fromarray(np.eye(before, dtype=np.float32)).resize((before, after), Image.Resampling.BICUBIC)
    )
