"""The values that a search passes along: drafts of a model, and candidates that could be written."""

from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from fmx.runtime.model_file import ModelFile

# How a candidate departs from the original: not at all, by rounding, or by weights that were fitted to pictures.
Departure = Literal["none", "rounded", "fitted"]


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    file: ModelFile
    departure: Departure
    graph: ir.Model | None = None  # the file's, ending at the logits
    stages: "Stages | None" = None  # makes this a plan, whose `file` is only that of its first stage
    start_of: "Candidate | None" = None  # the one that this ends early, and that can go on from where it stops

    @property
    def last_stage(self) -> "Candidate":
        return self.stages.second if self.stages else self


@dataclass(frozen=True)
class Stages:
    first: Candidate
    second: Candidate
    margin: float
    always: Candidate | None = None  # their file, made to pass every picture on, if it has been built to be timed

    @property
    def is_one_network(self) -> bool:
        return self.first.start_of is self.second


@dataclass(frozen=True)
class Int8Settings:
    method: str  # of choosing ranges
    float_share: float = 0.0  # of the layers: the most sensitive ones
    merge: bool = False  # Inception's branches


@dataclass(frozen=True, eq=False)
class Draft:
    """What the techniques so far have settled on. The graph is in float, gives logits, and is never changed."""

    graph: ir.Model
    candidate: Candidate  # this draft, built
    steps: tuple[str, ...] = ()
    int8: Int8Settings | None = None
    int8_positions: int = 0  # in a float network, the wide layers that meet no more than these are in INT8
    names: tuple[str, ...] = ()  # of what was cut down
    whole: ir.Model | None = None  # the graph before its branches were dropped, if any were
    uncut: "Draft | None" = None  # the draft before anything was cut down, if anything was
    earlier: tuple[Candidate, ...] = ()  # every candidate so far

    def changed(self, graph: ir.Model, *steps: str, name: str | None = None) -> "Draft":
        cut = replace(self, names=(*self.names, name), uncut=self.uncut or self) if name else self
        return replace(cut, graph=graph, steps=(*self.steps, *steps))
