"""The pruning pipeline: survey and weigh once; then choose, cut and refit for each wanted speedup."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fmx.core.machine import release_memory
from fmx.graph import graphs
from fmx.graph.channels import ChannelMap
from fmx.graph.passes import stride_before_pool
from fmx.graph.passes.runner import run_pass
from fmx.optimizer.pictures import BATCH
from fmx.optimizer.techniques.pruning.max_pool_thinning import (
    Thinning,
    best_thinnings,
    shortened,
    thin_pool,
    weigh_thinnings,
)
from fmx.optimizer.techniques.pruning.refit import Terms, refit
from fmx.optimizer.techniques.pruning.rotation import Rotation
from fmx.optimizer.techniques.pruning.selection import CostModel, Ranking
from fmx.optimizer.techniques.pruning.sensitivity import weigh_errors
from fmx.optimizer.techniques.pruning.surgery import cut
from fmx.optimizer.techniques.pruning.survey import Survey, spreads, survey

_SENSITIVITY_BATCHES, _POOL_BATCHES = 24, 10
# What removing channels gives up for the time that it saves, per unit of speedup. Taps must do as well.
_VARIANCE_PER_TIME, _STEEPEST = 0.09, 3.0  # tuned on three Fashion-MNIST GoogLeNets
_THINNED_SHARE = 0.03  # of the time; lighter layers keep their taps
_COHERENCE = 10  # nearby positions' errors add up, and so weigh more; measured on MobileNetV3 and EfficientNet
_FACTORS_FAVOUR = 3  # gradients overrate the errors of factors beside those of channels; tuned on two networks


class Subject(NamedTuple):
    """A network to prune, and what it is measured with."""

    model: ir.Model
    channels: ChannelMap
    batches: Sequence[np.ndarray]
    layer_milliseconds: Mapping[str, float]
    threads: int
    is_multi_label: bool = False


class Pruner:
    """Mixes and removes channels, thins kernels and pools, and factors layers. A refit mends their errors."""

    def __init__(self, subject: Subject, whole: ir.Model | None = None) -> None:
        """The refit aims at `whole`, if the subject is that model with branches dropped."""
        model, self._channels, self._batches, self._milliseconds, self._threads, is_multi_label = subject
        few = self._batches[:_SENSITIVITY_BATCHES]
        self._weighed_pictures = BATCH * len(few)
        matrices = weigh_errors(model, self._channels, few, self._threads, is_multi_label)
        release_memory()
        moments = spreads(model, self._channels, self._batches, self._threads)
        release_memory()
        rotation = Rotation(model, whole or model, moments, matrices)
        self._model = rotation.graph(model)
        self._whole = rotation.graph(whole) if whole else self._model
        self._moments, self._matrices = rotation.moments(moments), rotation.matrices(matrices)
        self._rankings: dict[frozenset[Thinning], Ranking] = {}

    @property
    def greatest_speedup(self) -> float:
        return self._ranking(frozenset()).greatest_speedup

    def rounded_up(self, speedup: float) -> float:
        return self._ranking(frozenset()).rounded_up(speedup)

    def lead_error(self, speedup: float) -> float:
        """Estimate, without cutting anything, how far a slight cut would typically move an answer's lead."""
        return math.sqrt(_COHERENCE * self._ranking(frozenset()).loss_at(speedup) / self._weighed_pictures)

    def prune(self, speedup: float) -> ir.Model:
        """Channels and pools give that speedup. Kernels give what more they can at a like price."""
        unthinned = self._ranking(frozenset())
        thinnings = best_thinnings(self._thinnings, lambda chosen: unthinned.loss_at(speedup / self._gain(chosen)))
        ranking, rest = self._ranking(thinnings), max(1, speedup / self._gain(thinnings))
        pruned = cut(self._model, self._channels, self._moments, ranking.keep_for(rest))
        for each in thinnings:
            thin_pool(pruned, each.pool, each.axis)
        terms = dict(self._terms(ranking, rest))
        release_memory()
        refit(pruned, self._survey, terms, self._batches, self._threads)
        release_memory()
        run_pass(graphs.tidy(pruned), stride_before_pool.rewrite)
        return graphs.tidy(pruned)

    def _terms(self, ranking: Ranking, speedup: float) -> Iterator[tuple[str, Terms]]:
        kept, factors_price = ranking.keep_for(speedup), _FACTORS_FAVOUR * ranking.price_at(speedup)
        shares, taps_price = ranking.cost.time_shares(kept), _VARIANCE_PER_TIME * (min(speedup, _STEEPEST) - 1)
        for layer in self._survey.targets:
            output, share = graphs.name_of(self._model.graph.node(layer).outputs[0]), shares.get(layer, 0.0)
            terms = Terms(
                outputs=self._channels.indices(output, kept),
                taps_worth=taps_price * share if share > _THINNED_SHARE else 0.0,
                factors_worth=factors_price * share,
                effects=self._matrices.get(output),
            )
            yield layer, terms

    def _ranking(self, thinnings: frozenset[Thinning]) -> Ranking:
        if thinnings not in self._rankings:
            cost = CostModel(self._model, self._channels, shortened(self._milliseconds, thinnings))
            self._rankings[thinnings] = Ranking(self._channels, self._moments, self._matrices, cost)
        return self._rankings[thinnings]

    @cached_property
    def _survey(self) -> Survey:
        return survey(self._model, self._whole, self._batches, self._threads)

    @cached_property
    def _thinnings(self) -> list[Thinning]:
        return list(weigh_thinnings(self._model, self._matrices, self._batches[:_POOL_BATCHES], self._threads))

    def _gain(self, thinnings: Collection[Thinning]) -> float:
        return sum(self._milliseconds.values()) / sum(shortened(self._milliseconds, thinnings).values())
