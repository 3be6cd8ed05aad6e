"""Giving a graph its `unknown` output. In a file of two stages, the stage that answers a picture also judges it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from fmx.calibrator.empty_frames import EmptyFrames, sample_places
from fmx.calibrator.strangeness import Strangeness, features_of
from fmx.core.card import Calibration, Card
from fmx.data.datasets import Dataset
from fmx.graph import graphs
from fmx.graph.appending import Appender, as_output
from fmx.graph.packing import pack
from fmx.graph.staging import Gate
from fmx.runtime.bulk_settings import default_plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import UNKNOWN, ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.stages import SECOND_STAGE

# A first stage is the worse judge, and passes most foreign pictures on, so it gets fewer of the false alarms.
_PERCENTILES = (98.5, 92.0)


class UnknownOutput:
    def __init__(self, model: ir.Model, card: Card, path: Path, threads: int | None) -> None:
        assert card.preprocessing is not None
        self._content, self._card, self._recipe = graphs.serialize(model), card, card.preprocessing
        self._path, self._threads, self._stages = path, threads, 2 if Gate.of(model) else 1

    def measures(self, typical: Dataset, unseen: Dataset) -> list[Strangeness]:
        """Return one for each stage."""
        measures = []
        for stage, percentile in enumerate(_PERCENTILES[-self._stages :]):
            file = self._giving_features(stage)
            measures.append(Strangeness.fitted(self.run(file, typical)).scaled_for(self.run(file, unseen), percentile))
        return measures

    def empty_frames(self, typical: Dataset) -> EmptyFrames:
        places = sample_places(self._recipe)
        samples = [each.tensor(self._recipe).reshape(len(each), -1)[:, places] for each in typical.batches(16)]
        return EmptyFrames.fitted(places, np.concatenate(samples))

    def file(
        self,
        calibration: Calibration,
        measures: Sequence[Strangeness],
        threshold: float = 0.0,
        empty_frames: EmptyFrames | None = None,
    ) -> ModelFile:
        model = graphs.deserialize(self._content)
        graph, gate, add = model.graph, Gate.of(model), Appender(model.graph, f"{UNKNOWN}/")
        column = measures[0].column(features_of(gate.first_logits if gate else graph.outputs[0], add), add, threshold)
        if gate:
            inside = Appender(gate.careful, f"{SECOND_STAGE}{UNKNOWN}/")
            column = gate.joined(column, measures[1].column(features_of(gate.second_logits, inside), inside, threshold))
        columns = add("Concat", column, empty_frames.columns(graph.inputs[0], add), axis=1) if empty_frames else column
        batch = (graph.inputs[0].shape or ["batch"])[0]
        graph.outputs.append(as_output(add("ReduceMax", columns, [1]), UNKNOWN, batch, 1))
        return pack(graphs.tidy(model), replace(self._card, calibration=calibration), self._path)

    def run(self, file: ModelFile, pictures: Dataset) -> np.ndarray:
        session = open_session(file, "auto" if self._card.target == "openvino" else "cpu", self._threads)
        pool = SessionPool(session, default_plan(session))
        return pool.outputs(pictures, pool.run_all)

    def _giving_features(self, stage: int) -> ModelFile:
        model = graphs.deserialize(self._content)
        logits, gate = model.graph.outputs[0], Gate.of(model)
        if gate:
            gate.open()
            logits = (gate.first_logits, gate.second_logits)[stage]
        add = Appender(model.graph, f"{UNKNOWN}/")
        features = as_output(add("Identity", features_of(logits, add)), "features", "batch", "features")
        return pack(graphs.up_to(model, features), self._card, self._path)
