"""PyTorch to a stock ONNX graph whose nodes bear the modules' names."""

import ast
import io
import re
from collections import Counter
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from fmx.core.errors import FmxError, first_line
from fmx.core.progress import silenced
from fmx.export.translations import TRANSLATIONS
from fmx.graph.graphs import IR_VERSION, OPSET, deserialize
from fmx.models.logits import WRAPPED_NAME, Logits, returning_logits

TRACED_BATCH = 2

_FORM: dict[str, Any] = {"input_names": ["input"], "output_names": ["logits"], "opset_version": OPSET}


def exportable(module: nn.Module, shape: tuple[int, ...], classes: int = 0) -> tuple[nn.Module, Tensor]:
    """Refuse what no export could get right. Return a module that gives one tensor, and its output for one input."""
    inputs = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            single = module(inputs[:1].clone())
    except Exception as error:
        raise FmxError(
            f"the model fails on a 1x{'x'.join(map(str, shape))} input: {first_line(error)}; check --size"
        ) from error
    if not isinstance(single, Tensor):
        return exportable(returning_logits(module, single, classes), shape)
    if not single.is_floating_point():
        raise FmxError(f"forward must return scores, not {single.dtype}; leave out the argmax or the threshold")
    try:
        with torch.no_grad():
            first, second = module(inputs.clone()), module(inputs.clone())
        problem = None if first.shape[0] == len(inputs) else f"3 inputs give the shape {tuple(first.shape)}"
    except Exception as error:
        problem = f"a batch of 3 fails with: {first_line(error)}"
    if problem:
        raise FmxError(f"forward fixes the batch size ({problem}); reshape with x.flatten(1) or x.size(0)")
    if single.shape != (1, *first.shape[1:]):
        raise FmxError(f"a batch of 1 gives the shape {tuple(single.shape)}; use x.flatten(1), not x.squeeze()")
    if not torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True):
        raise FmxError(
            "two PyTorch runs disagree, so forward is random in eval mode; give dropout training=self.training"
        )
    return module, first[0]


def trace(module: nn.Module, shape: tuple[int, ...]) -> tuple[ir.Model, torch.export.ExportedProgram | None]:
    """Return the graph, and the PyTorch program whose node names its values share. TorchScript has no such program."""
    example = (torch.zeros(TRACED_BATCH, *shape),)
    is_script = any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    try:
        with silenced():  # the exporter warns about its own internals, and prints whole graphs when it fails
            model, program = (_export_script(module, example), None) if is_script else _export_eager(module, example)
    except Exception as error:
        raise FmxError(f"PyTorch cannot export the model{_where(error)}: {first_line(_root(error))}") from error
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "fmx", None
    if program:
        _name_nodes(model, module)
    _name_batch(model)
    ClearMetadataAndDocStringPass()(model)  # it holds absolute paths and source lines
    return model, program


def _export_eager(module: nn.Module, example: tuple[Tensor]) -> tuple[ir.Model, torch.export.ExportedProgram | None]:
    program = torch.export.export(module, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    exported = torch.onnx.export(program, dynamo=True, custom_translation_table=TRANSLATIONS, verbose=False, **_FORM)
    assert exported is not None
    return exported.model, exported.exported_program


def _export_script(module: nn.Module, example: tuple[Tensor]) -> ir.Model:
    """Only PyTorch's older exporter reads TorchScript."""
    file: Any = io.BytesIO()
    script = module if isinstance(module, torch.jit.ScriptModule) else torch.jit.trace(module, example)
    batch = {name: {0: "batch"} for name in ("input", "logits")}
    torch.onnx.export(script, example, file, dynamo=False, dynamic_axes=batch, **_FORM)
    return deserialize(file.getvalue())


def _name_nodes(model: ir.Model, module: nn.Module) -> None:
    leaves = {name for name, layer in module.named_modules() if name and not list(layer.children())}
    norms = {name for name, layer in module.named_modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)}
    scopes = [
        ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1] for node in model.graph
    ]
    paths = [scope[-1] if scope else "" for scope in scopes]
    seen = Counter[str]()
    for index, node in enumerate(model.graph):
        path = paths[index]
        # A fused node loses its scope or takes its BatchNorm's, but its weight keeps the name.
        if node.op_type in ("Conv", "Gemm") and (not path or path in norms) and (weight := node.inputs[1]):
            path = (weight.name or "").rpartition(".")[0] or path
        name = path if path in leaves else f"{path}/{node.op_type}".lstrip("/")
        name = name.removeprefix(f"{WRAPPED_NAME}.") if isinstance(module, Logits) else name
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}#{seen[name]}"


def _name_batch(model: ir.Model) -> None:
    assert model.graph.inputs[0].shape is not None
    batch = model.graph.inputs[0].shape[0]
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        value.metadata_props.clear()
        if value.shape is not None:
            value.shape = ir.Shape(["batch" if size == batch else size for size in value.shape])
    for value in model.graph.initializers.values():
        value.metadata_props.clear()


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


def _where(error: BaseException) -> str:
    """Name the layer or operator, where the chain of errors does."""
    while True:
        if found := re.search(r"(?:translating node|While executing) %(\w+)", str(error)):
            return f" at layer {found[1]}"
        if error.__cause__ is None:
            return ""
        error = error.__cause__
