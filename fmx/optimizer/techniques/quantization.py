"""INT8 for the CPU: which range method, which layers stay in float, and whether to merge branches."""

import math
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from fmx.graph.passes import fast_stem, norm_as_convolution, patches_as_linear, pointwise_as_linear, pool_as_convolution
from fmx.graph.passes.runner import Rewrite
from fmx.graph.simplification import MERGE_BRANCHES, run_passes
from fmx.optimizer.candidates import Candidate, Draft, Int8Settings
from fmx.optimizer.techniques.precision.calibration import WIDEST_COVARIANCE, observe
from fmx.optimizer.techniques.precision.equalization import equalized
from fmx.optimizer.techniques.precision.int8 import by_sensitivity, quantize
from fmx.optimizer.techniques.precision.stem import with_quickest_stem
from fmx.optimizer.workbench import WORTHWHILE, Proposals, Workbench

_FOR_INT8_KERNELS = (pool_as_convolution.rewrite, pointwise_as_linear.rewrite)
_FLOAT_SHARES = (0.04, 0.12, 0.3)  # tuned on timm's ResNet-50 and Inception v3
_EQUALIZING_BATCHES = 4
_HASTY_WIDTH = 512  # channels; rounding wider layers with care takes most of the time
_FEWEST_MERGES = 2  # ResNet-50 has one, which gains nothing
_NEGLIGIBLE, _COMFORTABLE = 0.2, 0.3  # of the budget
_REPAYS_ERRORS = 1.15  # the speedup for which INT8 past the budget is worth mending: it leaves room for a first stage
_HOPELESS = 10  # percent of the answers changed


class Quantizer:
    """Calibrates a float graph once, to quantize it in several ways."""

    def __init__(self, bench: Workbench, graph: ir.Model, merge: bool = False, hasty: bool = False) -> None:
        """`hasty` is for a network whose other errors far outweigh those of rounding."""
        step, widest = (2, _HASTY_WIDTH) if hasty else (1, WIDEST_COVARIANCE)
        reports = run_passes(graph := graph.clone(), (norm_as_convolution.rewrite,))  # scales pass through it then
        self._graph, self._target, self._threads = balanced(bench, graph, step), bench.card.target, bench.trials.threads
        patches = () if self._target == "openvino" else (patches_as_linear.rewrite,)
        rewrites = (*(MERGE_BRANCHES if merge else ()), *patches, *stem_passes(bench), *_FOR_INT8_KERNELS)
        self._steps = [report.name for report in reports + run_passes(self._graph, rewrites) if report.applied]
        self._activations = observe(self._graph, bench.range_batches[::step], self._threads, widest)

    def quantized(self, settings: Int8Settings) -> tuple[ir.Model, list[str]]:
        """Return the graph, and the steps for its card."""
        ranked = by_sensitivity(self._graph, self._activations, settings.method)
        in_float = ranked[: math.ceil(settings.float_share * len(ranked))]
        step = f"int8 ({settings.method}{''.join(f', {layer} in float' for layer in in_float)})"
        graph = quantize(self._graph, self._activations, settings.method, in_float, self._target)
        return with_quickest_stem(graph, self._threads) if self._target == "cpu" else graph, [*self._steps, step]


def stem_passes(bench: Workbench) -> tuple[Rewrite, ...]:
    """OpenVINO has a kernel of its own for a first layer, and is slow at regrouping pixels."""
    return () if bench.card.target == "openvino" else (fast_stem.rewrite,)


def balanced(bench: Workbench, graph: ir.Model, step: int = 1) -> ir.Model:
    batches = bench.range_batches[:_EQUALIZING_BATCHES:step]
    return equalized(graph, observe(graph, batches, bench.trials.threads, widest_covariance=0))


def int8(bench: Workbench, draft: Draft) -> Proposals:
    trials, quantizer, tried = bench.trials, Quantizer(bench, draft.graph), list[Draft]()

    def error(each: Draft) -> float:
        return trials.reference("choice").lead_errors(trials.logits(each.candidate, "choice")).mean()

    def methods() -> Iterator[str]:
        yield from ("light clipping", "least squares")
        yield "heavy clipping" if error(tried[1]) < error(tried[0]) else "min-max"

    for method in methods():
        tried.append(_built(bench, draft, quantizer, Int8Settings(method)))
        yield tried[-1].candidate
        if trials.risk(tried[-1].candidate) <= _NEGLIGIBLE * bench.budget and bench.is_sound(tried[-1].candidate):
            break
        if not bench.is_faster(tried[0].candidate, draft.candidate, _gain_to_repay(bench, tried[0].candidate)):
            return draft
    best = safest = min(tried, key=error)
    if not bench.is_faster(best.candidate, draft.candidate):
        return draft
    assert best.int8 is not None
    for share in _FLOAT_SHARES:  # a near miss is a reason to have a safer candidate ready
        if trials.risk(safest.candidate) <= _COMFORTABLE * bench.budget:
            break
        safest = _built(bench, draft, quantizer, replace(best.int8, float_share=share))
        yield safest.candidate
    # A first stage needs only to be right about the easy pictures.
    if not bench.one_stage and trials.loss(best.candidate, "choice").changed < _HOPELESS:
        return best
    return next((each for each in (best, safest) if bench.forecast(each.candidate) <= bench.budget), draft)


def _gain_to_repay(bench: Workbench, candidate: Candidate) -> float:
    return WORTHWHILE if bench.forecast(candidate) <= bench.budget else _REPAYS_ERRORS


def merged_branches(bench: Workbench, draft: Draft) -> Proposals:
    if draft.int8 is None or draft.int8.float_share:
        return draft
    if (run_passes(draft.graph.clone(), MERGE_BRANCHES)[0].applied or 0) < _FEWEST_MERGES:
        return draft
    merged = _built(bench, draft, Quantizer(bench, draft.graph, merge=True), replace(draft.int8, merge=True))
    yield merged.candidate
    return merged if bench.is_faster(merged.candidate, draft.candidate) else draft


def _built(bench: Workbench, draft: Draft, quantizer: Quantizer, settings: Int8Settings) -> Draft:
    name = f"INT8, {settings.method}"
    name += f", {settings.float_share:.0%} of layers in float" if settings.float_share else ""
    name += ", merged branches" if settings.merge else ""
    graph, steps = quantizer.quantized(settings)
    candidate: Candidate = bench.candidate(name, graph, "int8", [*draft.steps, *steps], "rounded")
    return replace(draft, candidate=candidate, int8=settings)
