"""Choosing among the candidates: the fastest that pictures which it has not met confirm."""

from dataclasses import dataclass, replace

from fmx.core.progress import log
from fmx.optimizer.budget import Loss, charge, hardest_hit_class
from fmx.optimizer.candidates import Candidate
from fmx.optimizer.workbench import Workbench
from fmx.runtime.model_file import ModelFile

_EQUALLY_FAST = 1.02
# Few choice pictures must not rule out a model that the confirmation could pass.
_SLACK = {"none": float("inf"), "rounded": 2.0, "fitted": 1.3}


@dataclass(frozen=True)
class Judged:
    """A candidate, with all that was measured about it."""

    name: str
    file: ModelFile
    choice: Loss
    expected_drop: float
    ms: float | None  # for one picture; None where the target device is absent
    verdict: str = ""
    confirmation: Loss | None = None
    charged: float | None = None


def judge(candidates: list[Candidate], bench: Workbench) -> tuple[list[Judged], Judged]:
    """Return the original and every candidate, and the chosen one. The first candidate is the original, rewritten."""
    trials, plain = bench.trials, candidates[0]
    everyone = [trials.original, *candidates]
    times = trials.milliseconds(everyone, seconds=0.8) if trials.is_target else {}
    rows = {}
    for each in everyone:
        loss, verdict = trials.loss(each, "choice"), ""
        if times and each is not trials.original and times[each] * _EQUALLY_FAST > times[trials.original]:
            verdict = "no faster"
        elif each.departure != "none" and bench.forecast(each) > _SLACK[each.departure] * bench.budget:
            verdict = "loses too much"
        expected = loss.estimate if each.departure == "fitted" else loss.expected
        rows[each] = Judged(each.name, each.file, loss, expected, times.get(each), verdict)

    hopeful = [each for each in candidates[1:] if not rows[each].verdict]
    errors = {each: rows[each].choice.logit_error for each in hopeful}
    # Without the target device, the least precise comes first.
    for each in [*(fastest_first(errors, times) if times else hopeful[::-1]), plain]:
        loss = trials.loss(each, "confirmation")
        charged = 0.0 if each is plain else charge(loss, each.departure == "fitted")
        verdict = "chosen" if charged <= bench.budget else "not confirmed"
        rows[each] = replace(rows[each], verdict=verdict, confirmation=loss, charged=charged)
        if verdict == "chosen":
            break
    if each is plain:
        log.warning(
            f"nothing faster is confirmed within {bench.budget:g} points on {loss.images} pictures; keeping FP32"
        )
    elif not trials.scoring.is_multi_label and (hit := hardest_hit_class(*trials.evidence(each, "confirmation"))):
        log.warning(f"{bench.card.labels[hit[0]]!r} bears most of the loss: {hit[1]:.1f} points of its own")
    return list(rows.values()), rows[each]


def fastest_first(errors: dict[Candidate, float], times: dict[Candidate, float]) -> list[Candidate]:
    """Of those whose times differ by no more than noise, put the closest to the original first."""

    def rank(candidate: Candidate) -> tuple[float, float]:
        quickest_peer = min(times[each] for each in errors if times[each] * _EQUALLY_FAST >= times[candidate])
        return quickest_peer, errors[candidate]

    return sorted(errors, key=rank)
