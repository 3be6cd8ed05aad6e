"""Applying a rewrite to every node, and reporting what it did."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from fmx.graph.graphs import tidy

# Returns whether it changed the graph. Raises Decline, before any change, where the pattern is there but unsafe.
Rewrite = Callable[[ir.Node], bool]


class Decline(Exception):
    pass


@dataclass(frozen=True)
class PassReport:
    name: str
    nodes_before: int
    nodes_after: int
    applied: int | None = None  # None for a library's pass, which gives no count
    declined: dict[str, int] = field(default_factory=dict)  # reason -> places


def run_pass(model: ir.Model, rewrite: Rewrite) -> PassReport:
    before, applied = len(model.graph), 0
    while True:
        changes, declined = 0, Counter[str]()
        for node in list(model.graph):
            if node.graph is None or not any(value.uses() or value.is_graph_output() for value in node.outputs):
                continue  # an earlier rewrite replaced it
            try:
                changes += rewrite(node)
            except Decline as reason:
                declined[str(reason)] += 1
        if not changes:
            name = rewrite.__module__.rpartition(".")[2].replace("_", "-")
            return PassReport(name, before, len(model.graph), applied, dict(declined))
        applied += changes
        tidy(model)
