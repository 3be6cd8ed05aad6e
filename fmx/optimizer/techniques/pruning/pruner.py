"""The pruning pipeline: survey and weigh once; then choose, cut and refit for each wanted speedup."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fmx.core.machine import release_memory
from fmx.graph import graphs
from fmx.graph.channels import ChannelMap
from fmx.graph.passes import stride_before_pool
from fmx.graph.passes.runner import run_pass
from fmx.optimizer.techniques.pruning.max_pool_thinning import (
    Thinning,
    best_thinnings,
    shortened,
    thin_pool,
    weigh_thinnings,
)
from fmx.optimizer.techniques.pruning.refit import refit
from fmx.optimizer.techniques.pruning.rotation import Rotation
from fmx.optimizer.techniques.pruning.selection import CostModel, Ranking
from fmx.optimizer.techniques.pruning.sensitivity import weigh_errors
from fmx.optimizer.techniques.pruning.surgery import cut
from fmx.optimizer.techniques.pruning.survey import Survey, spreads, survey

_SENSITIVITY_BATCHES, _POOL_BATCHES = 24, 10
# What removing channels gives up for the time that it saves, per unit of speedup. Taps must do as well.
_VARIANCE_PER_TIME, _STEEPEST = 0.09, 3.0  # tuned on three Fashion-MNIST GoogLeNets
_THINNED_SHARE = 0.03  # of the time; lighter layers keep their taps


class Subject(NamedTuple):
    """A network to prune, and what it is measured with."""

    model: ir.Model
    channels: ChannelMap
    batches: Sequence[np.ndarray]
    layer_milliseconds: Mapping[str, float]
    threads: int
    is_multi_label: bool = False


class Trimmer:
    """Only removes channels, for which the others stand in."""

    def __init__(self, subject: Subject) -> None:
        model, channels, batches, self._milliseconds, threads, is_multi_label = subject
        self._model, self._channels = model, channels
        self._matrices = weigh_errors(model, channels, batches[:_SENSITIVITY_BATCHES], threads, is_multi_label)
        release_memory()
        self._moments = spreads(model, channels, batches, threads)
        self._rankings: dict[frozenset[Thinning], Ranking] = {}

    @property
    def greatest_speedup(self) -> float:
        return self._ranking(frozenset()).greatest_speedup

    def prune(self, speedup: float) -> ir.Model:
        return cut(self._model, self._channels, self._moments, self._ranking(frozenset()).keep_for(speedup))

    def _ranking(self, thinnings: frozenset[Thinning]) -> Ranking:
        if thinnings not in self._rankings:
            cost = CostModel(self._model, self._channels, shortened(self._milliseconds, thinnings))
            self._rankings[thinnings] = Ranking(self._channels, self._moments, self._matrices, cost)
        return self._rankings[thinnings]


class Pruner(Trimmer):
    """Also mixes channels and thins kernels and pools, whose errors it takes a refit to mend."""

    def __init__(self, subject: Subject, whole: ir.Model | None = None) -> None:
        """The refit aims at `whole`, if the subject is that model with branches dropped."""
        super().__init__(subject)
        model, self._batches, self._threads = subject.model, subject.batches, subject.threads
        rotation = Rotation(model, whole or model, self._moments, self._matrices)
        self._model = rotation.graph(model)
        self._whole = rotation.graph(whole) if whole else self._model
        self._moments, self._matrices = rotation.moments(self._moments), rotation.matrices(self._matrices)

    def prune(self, speedup: float) -> ir.Model:
        unthinned = self._ranking(frozenset())
        thinnings = best_thinnings(self._thinnings, lambda chosen: unthinned.loss_at(speedup / self._gain(chosen)))
        ranking, rest = self._ranking(thinnings), max(1, speedup / self._gain(thinnings))
        kept = ranking.keep_for(rest)
        pruned = cut(self._model, self._channels, self._moments, kept)
        for each in thinnings:
            thin_pool(pruned, each.pool, each.axis)
        outputs = {graphs.name_of(node): graphs.name_of(node.outputs[0]) for node in pruned.graph}
        columns = {layer: self._channels.indices(outputs[layer], kept) for layer in self._survey.targets}
        shares, price = ranking.cost.time_shares(kept), _VARIANCE_PER_TIME * (min(rest, _STEEPEST) - 1)
        worth = {layer: price * share for layer, share in shares.items() if share > _THINNED_SHARE}
        refit(pruned, self._survey, columns, worth, self._batches, self._threads)
        run_pass(pruned, stride_before_pool.rewrite)
        return graphs.tidy(pruned)

    @cached_property
    def _survey(self) -> Survey:
        return survey(self._model, self._whole, self._batches, self._threads)

    @cached_property
    def _thinnings(self) -> list[Thinning]:
        return list(weigh_thinnings(self._model, self._matrices, self._batches[:_POOL_BATCHES], self._threads))

    def _gain(self, thinnings: Collection[Thinning]) -> float:
        return sum(self._milliseconds.values()) / sum(shortened(self._milliseconds, thinnings).values())
