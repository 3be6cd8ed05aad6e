"""What every technique is given: the request, the pictures, and the means to build and measure candidates."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from fmx.core.card import Card, Precision
from fmx.data.datasets import Dataset
from fmx.graph import graphs
from fmx.graph.packing import pack
from fmx.optimizer.budget import Loss, one_picture
from fmx.optimizer.candidates import Candidate, Departure, Draft
from fmx.optimizer.pictures import Tensors
from fmx.optimizer.standard_form import with_activation
from fmx.optimizer.trials import Trials
from fmx.profiler.layers import profile_layers
from fmx.runtime.engines.devices import open_session

_RANGE_BATCHES = 16
_FAITHFUL = 0.5  # points; what learns from it has errors several times as large
WORTHWHILE = 1.03  # a smaller gain in speed is within the noise of timing it
_LITTLE, _CAREFUL_SECONDS = 1.015, 2.0


@dataclass(frozen=True, eq=False)
class Workbench:
    card: Card  # of the standard form, with the target
    trials: Trials
    budget: float
    precision: Precision | None = None
    prune: bool = True
    one_stage: bool = False
    max_latency: float | None = None
    minutes: float | None = None

    @property
    def latency_bound(self) -> float:
        """The milliseconds that the slowest picture may take."""
        return self.max_latency or self.trials.ms(self.trials.original)

    @property
    def range_batches(self) -> Tensors:
        return self.tensors(self.trials.splits.calibration)[:_RANGE_BATCHES]

    def tensors(self, pictures: Dataset) -> Tensors:
        assert self.card.preprocessing is not None
        return Tensors(pictures, self.card.preprocessing)

    def candidate(
        self, name: str, graph: ir.Model, precision: Precision, steps: Sequence[str], departure: Departure
    ) -> Candidate:
        """Make a file of a finished graph that gives logits."""
        steps = (*self.card.steps, *steps)
        card = replace(self.card, precision=precision, approximate=departure == "fitted", steps=steps)
        return Candidate(
            name, pack(with_activation(graph, card), card, self.trials.original.file.path), departure, graph
        )

    def steps_of(self, candidate: Candidate) -> tuple[str, ...]:
        """Return those that this search added."""
        assert candidate.file.card is not None
        return candidate.file.card.steps[len(self.card.steps) :]

    def forecast(self, candidate: Candidate) -> float:
        """Predict what the confirmation will charge, from the choice pictures.

        It takes half of the allowance for chance, since the forecast is cautious too; measured on flower networks.
        """
        trials = self.trials
        doubt = 1 if trials.splits.is_held_out else trials.reference("choice").doubt
        return doubt * trials.risk(candidate) + one_picture(len(trials.splits.confirmation)) / 2

    def teacher(self, draft: Draft) -> Candidate:
        """Return the quickest candidate that can stand in for the original."""
        faithful = [each for each in draft.earlier if each.departure != "fitted" and self.trials.risk(each) < _FAITHFUL]
        return min(faithful or draft.earlier[:1], key=self.trials.ms)

    def wanted(self, draft: Draft, pictures: int) -> np.ndarray:
        """Return what a cut-down graph should give on the first calibration pictures."""
        logits = self.trials.logits(self.teacher(draft), "calibration")[:pictures]
        if self.card.activation in ("softmax", "log-softmax"):  # that shifted each row as no linear layer can
            logits = logits - logits.mean(axis=1, keepdims=True)
        return logits[:, -graphs.channel_count(draft.graph.graph.outputs[0]) :]  # one score is the second's logit

    def outputs(self, graph: ir.Model, pictures: Dataset) -> np.ndarray:
        trials = self.trials
        return trials.run(pack(graph, self.card, trials.original.file.path), pictures, trials.device)

    def layer_times(self, candidate: Candidate) -> dict[str, float]:
        """Return each layer's milliseconds. One thread's are the steadiest."""
        milliseconds: dict[str, float] = defaultdict(float)
        for cost in profile_layers(open_session(candidate.file, "cpu", threads=1), self.range_batches[0][:1]):
            milliseconds[cost.name] += cost.ms
        return dict(milliseconds)

    def keeps_bound(self, candidate: Candidate) -> bool:
        return self.trials.slowest_ms(candidate) <= self.latency_bound

    def would_do(self, candidate: Candidate) -> bool:
        return self.keeps_bound(candidate) and self.forecast(candidate) <= self.budget

    def confirmation(self, candidate: Candidate) -> Loss:
        return dataclasses.replace(self.trials.loss(candidate, "confirmation"), forecast=self.trials.risk(candidate))

    def is_sound(self, candidate: Candidate) -> bool:
        """A second stage that the confirmation will refuse takes its pairs with it."""
        doubtful = (each for each in (candidate.last_stage, candidate) if each.departure != "none")
        return all(self.confirmation(each).charge <= self.budget for each in doubtful)

    def is_faster(self, candidate: Candidate, rival: Candidate, times: float = WORTHWHILE) -> bool:
        self.trials.retime([candidate, rival])
        return self.trials.ms(candidate) * times < self.trials.ms(rival)

    def gains_a_little(self, candidate: Candidate, rival: Candidate) -> bool:
        """A few percent can make room for a first stage, and take longer to tell from none."""
        self.trials.retime([candidate], _CAREFUL_SECONDS, beside=rival)
        return self.trials.ms(candidate) * _LITTLE < self.trials.ms(rival)


# Yields the candidates that it makes, and returns the draft for the next technique to build on.
Proposals = Generator[Candidate, None, Draft]
Technique = Callable[[Workbench, Draft], Proposals]
