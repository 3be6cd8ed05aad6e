"""`--minutes`: training the cut-down graph on the original's outputs, and on the labels where there are any."""

import numpy as np

from fmx.core.progress import log
from fmx.data.datasets import Dataset
from fmx.graph.features import feature_map_shape, with_feature_map
from fmx.graph.packing import pack
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.workbench import Proposals, Workbench
from fmx.runtime.bulk_settings import default_plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.parallel_sessions import SessionPool


def train(bench: Workbench, draft: Draft) -> Proposals:
    if not bench.minutes:
        return draft
    if not draft.uncut:
        log.info("not training: nothing could be cut from this network")
        return draft
    from fmx.graph.trainable import TrainableGraph  # these load PyTorch
    from fmx.training.tuning import tune_network

    trials, recipe, faithful = bench.trials, bench.card.preprocessing, bench.teacher(draft).graph
    assert recipe is not None and faithful is not None
    session = open_session(
        pack(with_feature_map(faithful), bench.card, trials.original.file.path), trials.device, trials.threads
    )
    pool = SessionPool(session, default_plan(session))

    def teacher(_: Dataset, images: np.ndarray) -> np.ndarray:
        return np.concatenate(list(pool.map(pool.run, np.array_split(images, min(len(images), 2 * pool.workers)))))

    network, pictures = TrainableGraph(draft.graph, features=True), trials.splits.for_training
    maps = feature_map_shape(draft.graph), feature_map_shape(faithful)
    tune_network(network, recipe, pictures, teacher, maps, trials.scoring, bench.minutes, trials.threads)
    trained = finished(bench, draft.changed(network.trained(), f"train ({bench.minutes:g} minutes)", name="trained"))
    yield trained.candidate
    return trained
