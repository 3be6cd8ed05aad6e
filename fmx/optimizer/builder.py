"""From a float graph to a candidate: a model file with its card, scored on the choice pictures."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from fmx.core.card import Card, Precision
from fmx.data.datasets import Dataset
from fmx.graph.packing import pack
from fmx.graph.passes import fast_stem, pool_as_convolution
from fmx.graph.simplification import MERGE_BRANCHES, run_passes
from fmx.optimizer.techniques.precision.calibration import Activation, observe
from fmx.optimizer.techniques.precision.equalization import equalized
from fmx.optimizer.techniques.precision.int8 import by_sensitivity, quantize
from fmx.optimizer.techniques.pruning.refit import refit_classifier
from fmx.optimizer.techniques.pruning.stages import BATCH
from fmx.optimizer.trials import Candidate, Trials

_RANGE_BATCHES, _EQUALIZING_BATCHES = 16, 4
_CLOSE_SHARE = 0.8


def close_calls(scores: np.ndarray, count: int) -> np.ndarray:
    """Pick mostly the pictures whose answer a small error would change. Random others keep the easy classes in view."""
    leaders, rng = np.sort(scores, axis=1)[:, -2:], np.random.default_rng(0)
    close, others = np.split(np.argsort(np.ptp(leaders, axis=1), kind="stable"), [int(_CLOSE_SHARE * count)])
    return rng.permutation(np.concatenate([close, rng.choice(others, count - len(close), replace=False)]))


class Builder:
    def __init__(self, card: Card, trials: Trials) -> None:
        self.card, self._trials = card, trials

    @cached_property
    def _batches(self) -> list[np.ndarray]:
        return list(self._tensors(self._trials.splits.calibration.select(slice(_RANGE_BATCHES * BATCH))))

    def pruning_batches(self, teacher: Candidate) -> list[np.ndarray]:
        splits = self._trials.splits
        chosen = close_calls(self._trials.logits(teacher.file, "calibration"), splits.in_memory)
        return list(self._tensors(splits.calibration.select(chosen)))

    def observe(self, graph: ir.Model, covariances: bool = True) -> dict[str, Activation]:
        return observe(graph, self._batches, self._trials.threads, covariances)

    def equalized(self, graph: ir.Model) -> ir.Model:
        return equalized(graph, observe(graph, self._batches[:_EQUALIZING_BATCHES], self._trials.threads, False))

    def cpu_quantizer(
        self, graph: ir.Model, steps: Collection[str] = (), merge: bool = False, teacher: Candidate | None = None
    ) -> Callable[[str, str, float], Candidate]:
        """Calibrate once, and return a function that quantizes with a range method and a share of layers in float."""
        graph = self.equalized(graph)
        rewrites = (*(MERGE_BRANCHES if merge else ()), fast_stem.rewrite, pool_as_convolution.rewrite)
        steps = [*steps, *(report.name for report in run_passes(graph, rewrites) if report.applied)]
        activations = self.observe(graph)

        def quantized(name: str, method: str, float_share: float) -> Candidate:
            ranked = by_sensitivity(graph, activations, method)
            in_float = ranked[: math.ceil(float_share * len(ranked))]
            step = f"int8 ({method}{''.join(f', {layer} in float' for layer in in_float)})"
            return self.build(name, quantize(graph, activations, method, in_float), "int8", [*steps, step], teacher)

        return quantized

    def build(
        self,
        name: str,
        graph: ir.Model,
        precision: Precision,
        steps: list[str],
        teacher: Candidate | None = None,
        exact: bool = False,
    ) -> Candidate:
        """With a `teacher`, the graph is a pruned one, whose classifier is first refitted to the teacher's logits."""
        trials = self._trials
        if teacher:
            wanted = trials.logits(teacher.file, "calibration")
            refit_classifier(graph, self._tensors(trials.splits.calibration), wanted, trials.threads)
        card = replace(self.card, precision=precision, steps=(*self.card.steps, *steps))
        candidate = Candidate(name, pack(graph, card, trials.original.path), pruned=teacher is not None, exact=exact)
        trials.score(candidate)
        return candidate

    def _tensors(self, pictures: Dataset) -> Iterator[np.ndarray]:
        recipe = self.card.preprocessing
        assert recipe is not None
        return (batch.tensor(recipe) for batch in pictures.batches(BATCH))
