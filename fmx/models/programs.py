"""Files that hold a network's code as well as its weights: TorchScript, and torch.export's .pt2."""

from collections.abc import Sequence
from typing import IO, Any, Self

import torch
from torch import Tensor, nn

from fmx.core.errors import FmxError


class Program(nn.Module):
    """A torch.export program. It was fixed in one mode when it was made, and refuses `eval()`."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        self.input_shape: tuple[Any, ...] = tuple(inputs[0].meta["val"].shape[1:])
        self.network = program.module(check_guards=False)
        self.network.validate_inputs = False  # type: ignore[assignment]  # either would hold it to one batch size
        if any(_normalises_by_batch(node) for node in program.graph.nodes):
            raise FmxError("the .pt2 file was made in training mode; call model.eval() before torch.export.export")

    def forward(self, x: Tensor) -> Any:
        return self.network(x)

    def train(self, mode: bool = True) -> Self:
        return self


def load_program(file: IO[bytes], members: Sequence[str], trusted: bool) -> nn.Module | None:
    """Return the network if the archive, whose files are `members`, is a program."""
    names = {member.rpartition("/")[2] for member in members}
    kind = "torch.export" if "archive_format" in names else "TorchScript" if "constants.pkl" in names else None
    if kind and not trusted:
        raise FmxError(
            f"{file.name} is a {kind} program, which can run code; pass --trust-pickle if you trust the file"
        )
    if kind == "TorchScript":
        return torch.jit.load(file, map_location="cpu")
    return Program(torch.export.load(file)) if kind else None


def _normalises_by_batch(node: torch.fx.Node) -> bool:
    return node.target is torch.ops.aten.batch_norm.default and bool(node.args[5]) and node.args[3] is not None
