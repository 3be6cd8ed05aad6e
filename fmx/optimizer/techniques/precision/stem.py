"""Choosing the form of an INT8 first layer. They all give the same bytes, so only the clock decides."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import onnx_ir as ir

from fmx.graph import graphs
from fmx.graph.passes.runner import Decline
from fmx.graph.probe import Probe
from fmx.graph.wide_stem import RUN_LENGTHS, stem_nodes, widened
from fmx.runtime.timing import paired_ms, take_turns

_SECONDS, _TURN_SECONDS = 0.08, 0.008


def with_quickest_stem(model: ir.Model, threads: int) -> ir.Model:
    forms = [model]
    for run in RUN_LENGTHS:
        with suppress(Decline):
            forms.append(widened(model, run))
    if len(forms) == 1:
        return model
    reader = graphs.name_of(stem_nodes(model)[-1].successors()[0])
    picture = np.ones((1, *graphs.sizes(model.graph.inputs[0])), np.float32)

    def stem_of(form: ir.Model) -> Callable[[], object]:
        return partial(Probe(form, [graphs.operand(form.graph.node(reader))], threads=threads), picture)

    timings = take_turns(dict(enumerate(map(stem_of, forms))), _SECONDS, turn_seconds=_TURN_SECONDS, settle_seconds=0)
    times = paired_ms(timings)
    return forms[min(times, key=times.__getitem__)]
