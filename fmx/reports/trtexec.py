"""The command that builds a TensorRT engine from a model file, without ONNX Runtime."""

import shlex

from fmx.runtime.model_file import ModelFile

# With --int8 but no Q/DQ nodes, TensorRT 10 makes up its ranges, and builds a wrong engine with no error.
_FLAGS = {"fp32": [], "fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}


def trtexec_lines(model: ModelFile) -> list[str]:
    """TensorRT 11 takes the precision from the graph alone. A file for another target gets no line."""
    if model.card is None or model.card.target != "tensorrt":
        return []
    shapes = f"--shapes={model.input.name}:{'x'.join(map(str, (1, *model.input_shape)))}"
    command = ["trtexec", f"--onnx={model.path}", f"--saveEngine={model.path.with_suffix('.engine')}", shapes]
    return [
        f"TensorRT 10: {shlex.join(command + _FLAGS[model.card.precision])}",
        f"TensorRT 11: {shlex.join(command)}",
    ]
