"""Lower precision for GPUs. CUDA has no INT8 convolution, so only TensorRT gets that."""

from fmx.core.progress import log
from fmx.graph.simplification import PASSES, run_passes
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.precision.calibration import RANGE_METHODS, observe
from fmx.optimizer.techniques.precision.fp16 import overflowing_layer, to_fp16
from fmx.optimizer.techniques.precision.int8 import quantize
from fmx.optimizer.techniques.quantization import balanced
from fmx.optimizer.workbench import Proposals, Workbench


def fp16(bench: Workbench, draft: Draft) -> Proposals:
    graph = draft.graph.clone()
    steps = [report.name for report in run_passes(graph, PASSES[bench.card.target]) if report.applied]
    if layer := _too_large(bench, draft):
        log.warning(f"not lowering the precision: {layer} has values too large for FP16")
    elif bench.precision != "int8":
        yield bench.candidate("FP16", to_fp16(graph), "fp16", [*steps, "fp16"], "rounded")
    return draft.changed(graph, *steps)


def symmetric_int8(bench: Workbench, draft: Draft) -> Proposals:
    """TensorRT runs what is left between the INT8 layers in FP16."""
    if bench.precision == "fp16" or _too_large(bench, draft):
        return draft
    graph = balanced(bench, draft.graph)
    activations = observe(graph, bench.range_batches, bench.trials.threads)
    for method in RANGE_METHODS:
        quantized = quantize(graph, activations, method, target="tensorrt")
        yield bench.candidate(
            f"INT8, {method}", quantized, "int8", [*draft.steps, f"int8 ({method}, symmetric)"], "rounded"
        )
    return draft


def _too_large(bench: Workbench, draft: Draft) -> str | None:
    activations = observe(draft.graph, bench.range_batches, bench.trials.threads, widest_covariance=0)
    return overflowing_layer(draft.graph, activations)
