"""The pruning pipeline: survey, weigh, rank once; then cut and refit for each wanted speedup."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fmx.export import graphs
from fmx.export.pruning.channels import ChannelMap
from fmx.export.pruning.refit import refit
from fmx.export.pruning.selection import CostModel, Ranking
from fmx.export.pruning.sensitivity import weigh_errors
from fmx.export.pruning.surgery import cut
from fmx.export.pruning.survey import survey

_SENSITIVITY_BATCHES = 3
# What removing channels gives up for the time that it saves, per unit of speedup. Taps must do as well.
_VARIANCE_PER_TIME, _STEEPEST = 0.09, 3.0
_THINNED_SHARE = 0.03  # of the time; lighter layers keep their taps


class Pruner:
    def __init__(
        self,
        model: ir.Model,
        channels: ChannelMap,
        batches: Sequence[np.ndarray],
        layer_milliseconds: Mapping[str, float],
        threads: int,
    ) -> None:
        self._model, self._channels, self._batches, self._threads = model, channels, batches, threads
        self._survey = survey(model, channels, batches, threads)
        moments = self._survey.moments
        matrices = weigh_errors(model, channels, moments, batches[:_SENSITIVITY_BATCHES], threads)
        self._cost = CostModel(model, channels, layer_milliseconds)
        self.ranking = Ranking(channels, moments, matrices, self._cost)

    def prune(self, speedup: float) -> ir.Model:
        kept = self.ranking.keep_for(speedup)
        pruned = cut(self._model, self._channels, self._survey.moments, kept)
        outputs = {graphs.name_of(node): graphs.name_of(node.outputs[0]) for node in pruned.graph}
        columns = {layer: self._channels.indices(outputs[layer], kept) for layer in self._survey.targets}
        shares, price = self._cost.time_shares(kept), _VARIANCE_PER_TIME * (min(speedup, _STEEPEST) - 1)
        worth = {layer: price * share for layer, share in shares.items() if share > _THINNED_SHARE}
        refit(pruned, self._survey, columns, worth, self._batches, self._threads)
        return graphs.tidy(pruned)
