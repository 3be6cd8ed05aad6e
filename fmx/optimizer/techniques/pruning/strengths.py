"""The pruning technique: choosing how far to go."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from fmx.core.progress import log
from fmx.graph.channels import map_channels
from fmx.graph.layer_table import describe, total_flops
from fmx.graph.passes.runner import Decline
from fmx.graph.simplification import run_passes
from fmx.optimizer.candidates import Candidate, Draft
from fmx.optimizer.techniques.quantization import stem_passes
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import promised_ms, roomy_bound
from fmx.optimizer.workbench import WORTHWHILE, Proposals, Workbench

# These were tuned on three Fashion-MNIST GoogLeNets.
_FIRST_SPEEDUP, _LONGEST_STEP, _GREATEST_SPEEDUP = 2.3, 1.6, 10.0
_AIMS = (1.15, 0.9, 0.6)  # shares of the budget: forecasts are noisy, so the confirmation gets a range to pick from
_NEAR = 0.1  # of the budget
_CHARGE_GROWTH = 1.3  # the charge grows about as (speedup - 1) to this power
_CLOSE_SHARE = 0.8
_GENTLE_SPEEDUP, _MOST_STRENGTHS = 1.35, 4  # the first for a network that is shrunk already; tuned on flowers
_GENTLE_WEIGHTS = 18e6  # a network with more has as many times more to spare; tuned on ResNet-18 and ResNet-50
_GENTLE_REACH = 0.5  # of the way to the greatest speedup, which leaves a layer almost nothing
_FEWEST_PICTURES = 256
_AFTER_TRAINING = 0.5  # of the close calls are left; measured on MobileNetV3 and ResNet-18
_SECOND_STAGE_RISK, _SECOND_STAGE_GAIN = 0.3, 1.5  # of the budget, and the least speedup that repays the time
_RISK_NOISE = 0.05  # of a forecast
_NORMAL_SIZES = ndtri(np.linspace(0.5, 0.999, 200))  # of errors whose standard deviation is 1, in order


class Strengths:
    """One draft, pruned as far as is asked."""

    def __init__(self, bench: Workbench, draft: Draft, slightly: bool = False) -> None:
        """A slight cut gains nothing from more pictures, which take most of the time and memory."""
        from fmx.optimizer.techniques.pruning.pruner import Pruner, Subject  # it loads PyTorch

        model, trials = draft.graph.clone(), bench.trials
        # The stem is thinned in the form in which it will run.
        self._steps = [
            report.name for report in run_passes(model, stem_passes(bench) if draft.int8 else ()) if report.applied
        ]
        channels = map_channels(model)
        if not channels.prunable:
            raise Decline("no layer's channels can be removed safely")
        if len(trials.splits.calibration) < _FEWEST_PICTURES:
            raise Decline(f"that needs {_FEWEST_PICTURES} pictures to calibrate on")
        margins = trials.scoring.margins(trials.logits(bench.teacher(draft), "calibration"))
        size = bench.range_batches.recipe.size
        count = _FEWEST_PICTURES if slightly else trials.splits.for_pruning(total_flops(model), size)
        batches = bench.tensors(trials.splits.calibration.select(close_calls(margins, count)))
        times = bench.layer_times(draft.candidate)
        subject = Subject(model, channels, batches, times, trials.threads, trials.scoring.is_multi_label)
        self._pruner = Pruner(subject, draft.whole)
        self._bench, self.greatest = bench, min(_GREATEST_SPEEDUP, self._pruner.greatest_speedup)
        self.drafts = {1.0: draft}  # by speedup
        self._slightly = slightly

    def is_new(self, speedup: float) -> bool:
        """Say whether that would cut other channels than a strength that was built already."""
        return self._pruner.rounded_up(speedup) not in map(self._pruner.rounded_up, self.drafts)

    def foreseen_risk(self, speedup: float) -> float:
        """Return about what a slight cut would add to the risk, in none of the time that building it takes."""
        return self._bench.trials.reference("confirmation").risk(self._pruner.lead_error(speedup) * _NORMAL_SIZES)

    def pruned(self, speedup: float) -> Candidate:
        draft, graph = self.drafts[1], self._pruner.prune(speedup)
        share = f"{total_flops(graph) / total_flops(draft.graph):.1%}"
        cut = draft.changed(graph, *self._steps, f"prune ({share} of FLOPs kept)", name=f"pruned to {share}")
        self.drafts[speedup] = finished(self._bench, cut, faithful=self._slightly)
        return self.drafts[speedup].candidate


def prune(bench: Workbench, draft: Draft) -> Proposals:
    if not bench.prune:
        return draft
    try:
        strengths = Strengths(bench, draft)
    except Decline as reason:
        log.info(f"not pruning: {reason}")
        return draft
    yield from (_up_to_the_budget if bench.one_stage else _while_it_pays)(bench, strengths)
    drafts = dict(sorted(strengths.drafts.items()))
    del strengths  # its survey is most of a search's memory
    singles = [*draft.earlier, *(each.candidate for each in drafts.values())]
    if draft.uncut and not bench.one_stage and (speedup := _harmless_speedup(bench, drafts)):
        singles.append(Strengths(bench, draft.uncut).pruned(speedup))
        yield singles[-1]
    return _best_to_train(bench, list(drafts.values()), singles)


def _best_to_train(bench: Workbench, drafts: list[Draft], singles: list[Candidate]) -> Draft:
    return min(drafts[::-1], key=lambda draft: _hoped_ms(bench, draft.candidate, singles))


def _hoped_ms(bench: Workbench, candidate: Candidate, singles: list[Candidate]) -> float:
    """Training leaves a network's own time as it is, and saves some of the time for the pictures that go on."""
    own = bench.trials.ms(candidate)
    if bench.one_stage:
        return own
    return own + (_AFTER_TRAINING if bench.minutes else 1) * (promised_ms(bench, candidate, singles) - own)


def _harmless_speedup(bench: Workbench, drafts: dict[float, Draft]) -> float | None:
    """A network with channels to spare at a smaller size has them at its own, where it can be the second stage.

    Says are left out: they would hide the errors that pruning adds. So would a large risk, in its own noise.
    """
    risks = np.array([bench.trials.own_risk(each.candidate) for each in drafts.values()])
    added = np.maximum.accumulate(np.maximum(risks - np.minimum.accumulate(risks), _RISK_NOISE * risks))
    gains = [bench.trials.ms(drafts[1].candidate) / bench.trials.ms(each.candidate) for each in drafts.values()]
    speedup, gain = (np.interp(_SECOND_STAGE_RISK * bench.budget, added, each) for each in (list(drafts), gains))
    return float(speedup) if gain >= _SECOND_STAGE_GAIN else None


def _while_it_pays(bench: Workbench, strengths: Strengths) -> Iterator[Candidate]:
    """A first stage may lose more than the budget, until it passes on so many pictures that the whole is slower."""
    draft, greatest = strengths.drafts[1], strengths.greatest
    singles, speedup = list(draft.earlier), _FIRST_SPEEDUP
    if draft.uncut:
        weights = sum(layer.parameters for layer in describe(draft.uncut.graph)[0])
        speedup = min(_GENTLE_SPEEDUP * max(1, weights / _GENTLE_WEIGHTS), greatest**_GENTLE_REACH)
    if bench.minutes:
        speedup = _stronger(speedup, greatest)
    leader = draft.candidate
    for _ in range(_MOST_STRENGTHS if min(speedup, greatest) > WORTHWHILE else 0):
        singles.append(newest := strengths.pruned(min(speedup, greatest)))
        yield newest
        bench.trials.retime([leader, newest])  # timed minutes apart, they can be a third out
        best, hoped = (_hoped_ms(bench, each, singles) for each in (leader, newest))
        leader = newest if hoped < best else leader
        if hoped >= WORTHWHILE * best or speedup >= greatest:
            break
        speedup = _stronger(speedup, greatest)
    if draft.uncut:
        # Where the latency bound sets the first stage's size, it should fill the room that there is.
        is_bound = bench.trials.ms(leader) + bench.trials.ms(draft.uncut.candidate) > roomy_bound(bench)
        tried = sorted(strengths.drafts)[1:]
        ranked = sorted(tried, key=lambda each: _hoped_ms(bench, strengths.drafts[each].candidate, singles))
        yield from map(strengths.pruned, _halfway_between(sorted(ranked if is_bound else ranked[:2]), tried))


def _halfway_between(speedups: list[float], tried: list[float]) -> list[float]:
    halfway = (math.sqrt(gentler * stronger) for gentler, stronger in pairwise(speedups))
    return [each for each in halfway if is_worth_trying(each, tried)]


def _stronger(speedup: float, greatest: float) -> float:
    return speedup * min(_LONGEST_STEP, (greatest / speedup) ** _GENTLE_REACH)


def _up_to_the_budget(bench: Workbench, strengths: Strengths) -> Iterator[Candidate]:
    charges: dict[float, float] = {}  # by speedup
    for aim in (0.0, *_AIMS):
        wanted = aim * bench.budget
        speedup = min(speedup_for(wanted, charges), strengths.greatest)
        has_fallback = aim < 1 and any(abs(each - wanted) < _NEAR * bench.budget for each in charges.values())
        if is_worth_trying(speedup, charges) and not has_fallback:
            yield (candidate := strengths.pruned(speedup))
            charges[speedup] = bench.forecast(candidate)


def is_worth_trying(speedup: float, tried: Iterable[float]) -> bool:
    return speedup >= WORTHWHILE and all(abs(math.log(speedup / each)) >= math.log(WORTHWHILE) for each in tried)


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
