"""Proposing candidates for each target, guided by their loss on the choice pictures."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from fmx.core.card import Precision
from fmx.core.progress import log
from fmx.graph import graphs
from fmx.graph.channels import map_channels
from fmx.graph.layer_table import flops
from fmx.graph.passes import fast_stem
from fmx.graph.simplification import MERGE_BRANCHES, PASSES, PLAIN_BRANCHES, run_passes
from fmx.optimizer.budget import forecast, images_to_confirm
from fmx.optimizer.builder import Builder
from fmx.optimizer.techniques.precision.calibration import RANGE_METHODS
from fmx.optimizer.techniques.precision.fp16 import overflowing_layer, to_fp16
from fmx.optimizer.techniques.precision.int8 import quantize
from fmx.optimizer.techniques.pruning.pruner import Pruner
from fmx.optimizer.trials import CALIBRATION_SHARE, CHOICE_SHARE, Candidate, Trials
from fmx.profiler.layers import profile_layers
from fmx.runtime.engines.session import Session

_FLOAT_SHARES = (0.04, 0.12, 0.3)
_FIRST_SPEEDUP, _LONGEST_STEP = 2.3, 1.6
_AIMS = (1.15, 0.9, 0.6)  # shares of the budget: forecasts are noisy, so the confirmation gets a range to pick from
_NEAR = 0.1  # of the budget
_CHARGE_GROWTH = 1.3  # the charge grows about as (speedup - 1) to this power
_GREATEST_SPEEDUP = 10.0
_WORTHWHILE = 1.03


class Proposer:
    def __init__(self, builder: Builder, trials: Trials, budget: float) -> None:
        self._builder, self._trials, self._budget = builder, trials, budget
        self._graph = graphs.tidy(graphs.deserialize(trials.original.content))
        run_passes(self._graph, PLAIN_BRANCHES)

    def for_gpu(self, precision: Precision | None) -> Iterator[Candidate]:
        """Yield the least precise last. CUDA has no INT8 convolution."""
        graph, target = self._graph.clone(), self._builder.card.target
        steps = [report.name for report in run_passes(graph, PASSES[target]) if report.applied]
        if layer := overflowing_layer(graph, self._builder.observe(graph, covariances=False)):
            log.warning(f"not lowering the precision: {layer} has values too large for FP16")
            return
        if precision != "int8":
            yield self._builder.build("FP16", to_fp16(graph), "fp16", [*steps, "fp16"])
        if target == "tensorrt" and precision != "fp16":
            graph = self._builder.equalized(graph)
            activations = self._builder.observe(graph)
            for method in RANGE_METHODS:
                quantized = quantize(graph, activations, method, tensorrt=True)
                yield self._builder.build(f"INT8, {method}", quantized, "int8", [*steps, f"int8 ({method}, symmetric)"])

    def for_cpu(self, prune: bool) -> Iterator[Candidate]:
        plain = self._builder.build("FP32, fused activations", self._graph, "fp32", ["plain-branches"], exact=True)
        yield plain
        int8 = self._builder.cpu_quantizer(self._graph)
        by_method: dict[str, Candidate] = {}
        for method in RANGE_METHODS:
            by_method[method] = int8(f"INT8, {method}", method, 0.0)
            yield by_method[method]
            if self._forecast(by_method[method]) <= self._budget / 20:
                break
        method = min(by_method, key=lambda name: getattr(by_method[name].choice, "logit_error", math.inf))
        best, share = by_method[method], 0.0
        self._trials.time([plain, best], 0.6)
        int8_pays = (best.ms or 0) * _WORTHWHILE < (plain.ms or 0)
        for next_share in _FLOAT_SHARES if int8_pays else ():
            # A near miss, or too few pictures to tell, is a reason to have a safer candidate ready.
            if max(self._forecast(best), 100 / len(self._trials.splits.confirmation)) <= self._budget / 2:
                break
            safer = int8(f"INT8, {method}, {next_share:.0%} of layers in float", method, next_share)
            yield safer
            if self._forecast(best) > self._budget:
                best, share = safer, next_share
        use_int8 = int8_pays and self._forecast(best) <= self._budget

        merge = False
        if use_int8 and not share and run_passes(self._graph.clone(), MERGE_BRANCHES)[0].applied:
            merged = self._builder.cpu_quantizer(self._graph, merge=True)(
                f"INT8, {method}, merged branches", method, 0.0
            )
            yield merged
            self._trials.time([best, merged], 0.6)
            merge = (merged.ms or 0) * _WORTHWHILE < (best.ms or 0)

        base = best if use_int8 else plain

        def finish(graph: ir.Model, name: str, steps: list[str]) -> Candidate:
            if not use_int8:
                return self._builder.build(f"{name}, FP32", graph, "fp32", steps, base)
            return self._builder.cpu_quantizer(graph, steps, merge, base)(f"{name}, INT8", method, share)

        if prune:
            yield from self._pruned(base, finish)

    def _pruned(self, base: Candidate, finish: Callable[[ir.Model, str, list[str]], Candidate]) -> Iterator[Candidate]:
        """Home in on the greatest speedup that the confirmation can be expected to pass."""
        model = self._graph.clone()
        # The stem is thinned in the form in which it will run.
        rewrites = (fast_stem.rewrite,) if base.file.card and base.file.card.precision == "int8" else ()
        steps = [report.name for report in run_passes(model, rewrites) if report.applied]
        channels, needed = map_channels(model), images_to_confirm(self._budget)
        if not channels.prunable:
            log.info("not pruning: no layer's channels can be removed safely")
            return
        if len(self._trials.splits.confirmation) < needed:
            total = math.ceil(needed / (1 - CALIBRATION_SHARE - CHOICE_SHARE) / 100) * 100 + 100
            log.warning(f"not pruning: confirming a loss under {self._budget:g} points needs about {total} pictures")
            return
        costs = profile_layers(Session(base.file, "cpu", threads=1))
        milliseconds = {cost.name: sum(each.ms for each in costs if each.name == cost.name) for cost in costs}
        pruner = Pruner(model, channels, self._builder.pruning_batches(base), milliseconds, self._trials.threads)
        greatest = min(_GREATEST_SPEEDUP, pruner.greatest_speedup)
        charges: dict[float, float] = {}  # by speedup
        for aim in (0.0, *_AIMS):
            speedup = min(_speedup_for(aim * self._budget, charges), greatest)
            is_tried = any(abs(math.log(speedup / tried)) < math.log(_WORTHWHILE) for tried in charges)
            has_fallback = aim < 1 and any(
                abs(each - aim * self._budget) < _NEAR * self._budget for each in charges.values()
            )
            if speedup < _WORTHWHILE or is_tried or has_fallback:
                continue
            graph = pruner.prune(speedup)
            share = sum(map(flops, graph.graph)) / sum(map(flops, self._graph.graph))
            candidate = finish(graph, f"{share:.1%} of FLOPs", [*steps, f"prune ({share:.1%} of FLOPs kept)"])
            yield candidate
            charges[speedup] = self._forecast(candidate)

    def _forecast(self, candidate: Candidate) -> float:
        assert candidate.choice is not None
        return forecast(candidate.choice, candidate.pruned, len(self._trials.splits.confirmation))


def _speedup_for(charge: float, charges: dict[float, float]) -> float:
    """Interpolate between the tries so far. Past the fastest, go warily: the loss can rise all at once."""
    if not charges:
        return _FIRST_SPEEDUP
    speedups = sorted(charges)
    rising = np.log(np.maximum.accumulate([max(charges[each], 1e-6) for each in speedups]))
    wanted = math.log(max(charge, 1e-6))
    beyond = (wanted - np.clip(wanted, rising[0], rising[-1])) / _CHARGE_GROWTH
    gain = math.exp(np.interp(wanted, rising, np.log(np.array(speedups) - 1)) + beyond)
    return min(1 + gain, _LONGEST_STEP * speedups[-1])
