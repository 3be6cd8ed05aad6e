"""Whether the budget holds on unseen pictures, over many draws of the pictures that confirm it."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from benchmarks.flowers import exports
from fmx.optimizer import search
from fmx.optimizer.candidates import Draft
from fmx.optimizer.confirmation import climb
from fmx.optimizer.techniques import early_exit, two_stages
from fmx.optimizer.trials import Trials

SEEDS = 20


class Redrawn(Trials):
    """A finished search's trials, had its confirmation pictures been another sample. Logits and times are reused."""

    def __init__(self, trials, rows):
        self._whole, self._rows = trials, rows
        splits = replace(trials.splits, confirmation=trials.splits.confirmation.select(rows))
        super().__init__(trials.original, splits, trials.device, trials.is_target, trials.threads)

    def logits(self, candidate, purpose):
        if candidate.stages:
            return super().logits(candidate, purpose)
        if purpose in ("confirmation", "timing"):
            return self._whole.logits(candidate, "confirmation")[self._rows]
        return self._whole.logits(candidate, purpose)

    def ms(self, candidate):
        return super().ms(candidate) if candidate.stages else self._whole.ms(candidate)

    def slowest_ms(self, candidate):
        """The sum of its stages' times will do, so no file of both is timed."""
        if candidate.stages:
            candidate = replace(candidate, stages=replace(candidate.stages, always=None))
        return super().slowest_ms(candidate)

    def retime(self, candidates, seconds, beside):
        pass


def run(settings):
    rows = []
    for name, model in exports(settings):
        with patch.object(search, "conclude", wraps=search.conclude) as conclude:
            search.optimize(model, settings.flowers, settings.work / "budget.onnx")
        rows.append({"Model": name, **over_seeds(*conclude.call_args.args[:2])})
    return rows


def over_seeds(candidates, bench):
    """Each seed picks the stages and the margin, and climbs, anew. Only its choice meets the test split.

    All seeds share that split's luck, so each choice also meets the confirmation pictures that its draw left out.
    """
    singles, losses, left_out, speeds = tuple(each for each in candidates if not each.stages), [], [], []
    draft = Draft(singles[0].graph, singles[0], earlier=tuple(each for each in singles if not each.start_of))
    starts = {each.start_of: each for each in singles if each.start_of}
    count = len(bench.trials.splits.confirmation)
    for seed in range(SEEDS):
        drawn = np.random.default_rng(seed).integers(count, size=count)
        redrawn = replace(bench, trials=Redrawn(bench.trials, drawn))
        so_far = (*draft.earlier, *two_stages.plans(redrawn, draft))
        with patch.object(early_exit, "_start_of", lambda _bench, _draft, whole: starts.get(whole)):
            midway = list(early_exit.answer_midway(redrawn, replace(draft, earlier=so_far)))
        chosen = climb([*so_far, *midway], redrawn).chosen
        losses.append(redrawn.trials.loss(chosen, "test"))
        left_out.append(Redrawn(bench.trials, np.setdiff1d(range(count), drawn)).loss(chosen, "confirmation").drop)
        speeds.append(redrawn.trials.ms(bench.trials.original) / redrawn.trials.ms(chosen))
    worst = max(losses, key=lambda loss: loss.drop)
    return {
        "Speed over the input model": f"{min(speeds):.1f}x to {max(speeds):.1f}x",
        "Mean loss, val left out": f"{np.mean(left_out):.2f}",
        "Mean loss, test": f"{np.mean([loss.drop for loss in losses]):.2f}",
        "Worst on test, and its standard error": f"{worst.drop:.2f} ± {worst.drop_error:.2f}",
        "Past the budget by two of those": sum(loss.drop > bench.budget + 2 * loss.drop_error for loss in losses),
    }
