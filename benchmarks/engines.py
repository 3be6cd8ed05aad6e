"""Each engine's ways to run a batch, and the comparison that takes the best way of each."""

import hashlib
from collections import Counter
from functools import partial

import numpy as np

from benchmarks.subjects import for_peers
from fmx.core.machine import usable_cpus
from fmx.data.data_folders import open_dataset
from fmx.runtime.bulk_settings import Plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.stages import with_margin
from fmx.runtime.timing import take_turns

CALIBRATION_IMAGES = 300  # NNCF's default
TIMED_IMAGES = 192
TURN_IMAGES = 32  # a shared machine's speed can halve within a second or two


class Fmx:
    def __init__(self, path, device="cpu", slowest=False):
        """With `slowest`, every picture goes on to any second stage."""
        self.path, self.file, self._device = path, ModelFile.read(path), device
        if slowest:
            self.file = with_margin(self.file, np.inf)

    def ways(self, shape):
        """All cores on the whole batch, or each core on its own share."""
        session = open_session(self.file, self._device)
        if shape[0] == 1:
            return [session.run]
        pool = SessionPool(session, Plan(1, 1, usable_cpus()))

        def in_parts(count, batch):
            list(pool.map(pool.run, np.array_split(batch, count)))

        return [session.run, partial(in_parts, usable_cpus()), partial(in_parts, shape[0])]

    def runner(self):
        return open_session(self.file, self._device).run


class OpenVino:
    """Compiled for each fixed shape. With `calibration`, after NNCF's default post-training quantization."""

    def __init__(self, model, calibration=None):
        import openvino

        self.path, self._core = model.with_suffix(".openvino.bin" if calibration else ".float.bin"), openvino.Core()
        if not self.path.exists():
            import nncf

            network = self._core.read_model(for_peers(model))
            if calibration:
                has_attention = any(layer.op == "Softmax" for layer in ModelFile.read(model).layers)
                kind = nncf.ModelType.TRANSFORMER if has_attention else None
                network = nncf.quantize(network, nncf.Dataset(calibration), model_type=kind)
            openvino.save_model(network, self.path.with_suffix(".xml"), False)

    def _compile(self, shape, hint):
        model = self._core.read_model(self.path.with_suffix(".xml"))
        model.reshape(list(shape))
        return self._core.compile_model(model, "CPU", {"PERFORMANCE_HINT": hint})

    def ways(self, shape):
        import openvino

        ways = [partial(self._compile(shape, "LATENCY").create_infer_request().infer, share_inputs=True)]
        if shape[0] > 1:
            queue = openvino.AsyncInferQueue(self._compile((1, *shape[1:]), "THROUGHPUT"))

            def streams(batch):
                for picture in batch[:, None]:
                    queue.start_async(picture, share_inputs=True)
                queue.wait_all()

            ways.append(streams)
        return ways

    def runner(self):
        shape = self._core.read_model(self.path.with_suffix(".xml")).input().partial_shape[1:]
        compiled = self._compile([-1, *shape], "LATENCY")
        return lambda batch: compiled(batch)[0]


def calibration_pictures(data, model):
    recipe = ModelFile.read(model).card.preprocessing
    return [
        each.tensor(recipe)
        for each in open_dataset(data, "train").shuffled().select(slice(CALIBRATION_IMAGES)).batches(1)
    ]


def through(way, tensor, size):
    for start in range(0, len(tensor), size):
        way(tensor[start : start + size])


def mean_milliseconds(engines, pictures, size):
    """Return the time for one picture. Each engine gets its own real `pictures`, and its best way to run a batch."""
    ways = {
        (name, number): way
        for name, engine in engines.items()
        for number, way in enumerate(engine.ways((size, *pictures[name].shape[1:])))
    }
    totals, step = Counter(), max(size, TURN_IMAGES)
    for start in range(0, max(map(len, pictures.values())), step):
        turns = {key: partial(through, way, pictures[key[0]][start : start + step], size) for key, way in ways.items()}
        totals.update({key: timing.typical_ms for key, timing in take_turns(turns, 0.2).items()})
    return {name: min(ms for key, ms in totals.items() if key[0] == name) / len(pictures[name]) for name in engines}


def timed_pictures(data, recipe):
    return open_dataset(data, "test").shuffled().select(slice(TIMED_IMAGES)).tensor(recipe)


def answers(engine, pictures, recipe, work):
    """Return the engine's top-1 answers. They are kept under the hash of the weights and the pictures."""
    key = hashlib.sha256(engine.path.read_bytes() + pictures.rows.tobytes() + pictures.targets.tobytes()).hexdigest()
    path = work / f"answers-{key[:24]}.npy"
    if not path.exists():
        run = engine.runner()
        np.save(path, np.concatenate([run(batch.tensor(recipe)).argmax(1) for batch in pictures.batches(4)]))
    return np.load(path)
