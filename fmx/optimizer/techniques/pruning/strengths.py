"""The pruning technique: choosing how far to go."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fmx.core.progress import log
from fmx.graph.channels import map_channels
from fmx.graph.layer_table import total_flops
from fmx.graph.passes import fast_stem
from fmx.graph.simplification import run_passes
from fmx.optimizer.candidates import Candidate, Draft
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import promised_ms
from fmx.optimizer.workbench import WORTHWHILE, Proposals, Workbench

# These were tuned on three Fashion-MNIST GoogLeNets.
_FIRST_SPEEDUP, _LONGEST_STEP, _GREATEST_SPEEDUP = 2.3, 1.6, 10.0
_AIMS = (1.15, 0.9, 0.6)  # shares of the budget: forecasts are noisy, so the confirmation gets a range to pick from
_NEAR = 0.1  # of the budget
_CHARGE_GROWTH = 1.3  # the charge grows about as (speedup - 1) to this power
_CLOSE_SHARE = 0.8
_GENTLE_SPEEDUP, _MOST_STRENGTHS = 1.35, 4  # the first for a network that is shrunk already; tuned on flowers
_FEWEST_PICTURES, _TRAINABLE = 256, 1.4


def prune(bench: Workbench, draft: Draft) -> Proposals:
    if not bench.prune:
        return draft
    from fmx.optimizer.techniques.pruning.pruner import Pruner  # it loads PyTorch

    model, trials = draft.graph.clone(), bench.trials
    # The stem is thinned in the form in which it will run.
    steps = [report.name for report in run_passes(model, (fast_stem.rewrite,) if draft.int8 else ()) if report.applied]
    channels = map_channels(model)
    if not channels.prunable:
        log.info("not pruning: no layer's channels can be removed safely")
        return draft
    if len(trials.splits.calibration) < _FEWEST_PICTURES:
        log.info(f"not pruning: that needs {_FEWEST_PICTURES} pictures to calibrate on")
        return draft
    margins = trials.scoring.margins(trials.logits(bench.teacher(draft), "calibration"))
    batches = list(
        bench.tensors(
            trials.splits.calibration.select(
                close_calls(margins, trials.splits.for_pruning(total_flops(model), bench.range_batches[0][0].nbytes))
            )
        )
    )
    pruner = Pruner(model, channels, batches, bench.layer_times(draft.candidate), trials.threads, draft.whole)
    greatest = min(_GREATEST_SPEEDUP, pruner.greatest_speedup)

    drafts = {1.0: draft}  # by speedup

    def pruned(speedup: float) -> Candidate:
        graph = pruner.prune(speedup)
        share = f"{total_flops(graph) / total_flops(draft.graph):.1%}"
        cut = draft.changed(graph, *steps, f"prune ({share} of FLOPs kept)", name=f"pruned to {share}")
        drafts[speedup] = finished(bench, cut)
        return drafts[speedup].candidate

    if bench.one_stage:
        yield from _up_to_the_budget(bench, pruned, greatest)
    else:
        yield from _while_it_pays(bench, draft, pruned, greatest)
    # Training makes up for some loss, so it starts from the smallest draft that was not far from paying.
    singles = [*draft.earlier, *(each.candidate for each in drafts.values())]
    promised = {speedup: promised_ms(bench, each.candidate, singles) for speedup, each in drafts.items()}
    reach = float("inf") if bench.one_stage else _TRAINABLE * min(promised.values())
    return drafts[max(speedup for speedup, ms in promised.items() if ms <= reach)]


def _while_it_pays(
    bench: Workbench, draft: Draft, pruned: Callable[[float], Candidate], greatest: float
) -> Iterator[Candidate]:
    """A first stage may lose more than the budget, until it passes on so many pictures that the whole is slower."""
    singles, speedup = list(draft.earlier), _GENTLE_SPEEDUP if draft.names else _FIRST_SPEEDUP
    best = promised_ms(bench, draft.candidate, singles)
    for _ in range(_MOST_STRENGTHS if greatest > WORTHWHILE else 0):
        singles.append(pruned(min(speedup, greatest)))
        yield singles[-1]
        promised = promised_ms(bench, singles[-1], singles)
        if promised * WORTHWHILE > best or speedup >= greatest:
            return
        best, speedup = promised, speedup * _LONGEST_STEP


def _up_to_the_budget(bench: Workbench, pruned: Callable[[float], Candidate], greatest: float) -> Iterator[Candidate]:
    charges: dict[float, float] = {}  # by speedup
    for aim in (0.0, *_AIMS):
        wanted = aim * bench.budget
        speedup = min(speedup_for(wanted, charges), greatest)
        is_tried = any(abs(math.log(speedup / tried)) < math.log(WORTHWHILE) for tried in charges)
        has_fallback = aim < 1 and any(abs(each - wanted) < _NEAR * bench.budget for each in charges.values())
        if speedup >= WORTHWHILE and not is_tried and not has_fallback:
            yield (candidate := pruned(speedup))
            charges[speedup] = bench.forecast(candidate)


def close_calls(margins: np.ndarray, count: int) -> np.ndarray:
    """Pick mostly the pictures whose answer a small error would change. Random others keep the easy classes in view."""
    rng = np.random.default_rng(0)
    close, others = np.split(np.argsort(margins, kind="stable"), [int(_CLOSE_SHARE * count)])
    return rng.permutation(np.concatenate([close, rng.choice(others, count - len(close), replace=False)]))


def speedup_for(charge: float, charges: dict[float, float]) -> float:
    """Interpolate between the tries so far. Past the fastest, go warily: the loss can rise all at once."""
    if not charges:
        return _FIRST_SPEEDUP
    speedups = sorted(charges)
    rising = np.log(np.maximum.accumulate([max(charges[each], 1e-6) for each in speedups]))
    wanted = math.log(max(charge, 1e-6))
    beyond = (wanted - np.clip(wanted, rising[0], rising[-1])) / _CHARGE_GROWTH
    gain = math.exp(np.interp(wanted, rising, np.log(np.array(speedups) - 1)) + beyond)
    return min(1 + gain, _LONGEST_STEP * speedups[-1])
