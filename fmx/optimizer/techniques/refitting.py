"""Finishing a draft whose graph was cut down: quantize it as the draft says, and refit its classifier."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fmx.core.card import Precision
from fmx.graph.packing import pack
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.pruning.refit import with_refitted_classifier
from fmx.optimizer.techniques.quantization import Quantizer
from fmx.optimizer.workbench import Workbench


def finished(bench: Workbench, draft: Draft) -> Draft:
    trials, graph, steps = bench.trials, draft.graph, list[str]()
    if draft.int8:
        graph, steps = Quantizer(bench, graph, draft.int8.merge, hasty=not bench.one_stage).quantized(draft.int8)

    def on_calibration_pictures(part: ir.Model) -> np.ndarray:
        return trials.run(pack(part, bench.card, trials.original.file.path), trials.splits.calibration, trials.device)

    wanted = trials.logits(bench.teacher(draft), "calibration")
    graph = with_refitted_classifier(graph, on_calibration_pictures, wanted)
    precision: Precision = "int8" if draft.int8 else "fp32"
    candidate = bench.candidate(
        ", ".join([*draft.names, precision.upper()]), graph, precision, [*draft.steps, *steps], "fitted"
    )
    return replace(draft, candidate=candidate)
