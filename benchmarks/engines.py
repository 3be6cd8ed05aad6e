"""Each engine's ways to run a batch, and the comparison that takes the best way of each."""

import hashlib
from functools import partial

import numpy as np

from benchmarks.subjects import for_peers
from fmx.core.machine import usable_cpus
from fmx.data.data_folders import open_dataset
from fmx.runtime.bulk_settings import Plan
from fmx.runtime.engines.devices import open_session
from fmx.runtime.model_file import ModelFile
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.timing import take_turns

CALIBRATION_IMAGES = 300  # NNCF's default


class OnnxRuntime:
    def __init__(self, path):
        self.path, self.file = path, ModelFile.read(path)

    def ways(self, batch):
        """All cores on the whole batch, or each core on its own share."""
        session = open_session(self.file, "cpu")
        ways = [partial(session.run, batch)]
        if len(batch) > 1:
            pool = SessionPool(session, Plan(1, 1, usable_cpus()))
            shares = np.array_split(batch, usable_cpus())
            ways += [lambda parts=parts: list(pool.map(pool.run, parts)) for parts in (shares, batch[:, None])]
        return ways

    def runner(self):
        return open_session(self.file, "cpu").run


class OpenVino:
    """NNCF's default post-training quantization, compiled for each fixed shape."""

    def __init__(self, model, calibration):
        import openvino

        self.path, self._core = model.with_suffix(".openvino.bin"), openvino.Core()
        if not self.path.exists():
            import nncf

            source = self._core.read_model(for_peers(model))
            openvino.save_model(nncf.quantize(source, nncf.Dataset(calibration)), self.path.with_suffix(".xml"), False)

    def _compile(self, shape, hint):
        model = self._core.read_model(self.path.with_suffix(".xml"))
        model.reshape(list(shape))
        return self._core.compile_model(model, "CPU", {"PERFORMANCE_HINT": hint})

    def ways(self, batch):
        import openvino

        ways = [partial(self._compile(batch.shape, "LATENCY").create_infer_request().infer, batch, share_inputs=True)]
        if len(batch) > 1:
            queue = openvino.AsyncInferQueue(self._compile(batch[:1].shape, "THROUGHPUT"))

            def streams():
                for picture in batch[:, None]:
                    queue.start_async(picture, share_inputs=True)
                queue.wait_all()

            ways.append(streams)
        return ways

    def runner(self):
        compiled = self._compile(
            [-1, *self._core.read_model(self.path.with_suffix(".xml")).input().partial_shape[1:]], "LATENCY"
        )
        return lambda batch: compiled(batch)[0]


def calibration_pictures(data, model):
    recipe = ModelFile.read(model).card.preprocessing
    return [
        each.tensor(recipe)
        for each in open_dataset(data, "train").shuffled().select(slice(CALIBRATION_IMAGES)).batches(1)
    ]


def best_milliseconds(engines, shapes, size, seconds):
    rng = np.random.default_rng(0)
    ways = {
        (name, number): way
        for name, engine in engines.items()
        for number, way in enumerate(engine.ways(rng.random((size, *shapes[name]), np.float32)))
    }
    timings = take_turns(ways, seconds)
    return {name: min(timing.p50_ms for key, timing in timings.items() if key[0] == name) for name in engines}


def answers(engine, pictures, recipe, work):
    """Return the engine's top-1 answers. They are kept under the hash of the weights and the pictures."""
    key = hashlib.sha256(engine.path.read_bytes() + pictures.rows.tobytes() + pictures.targets.tobytes()).hexdigest()
    path = work / f"answers-{key[:24]}.npy"
    if not path.exists():
        run = engine.runner()
        np.save(path, np.concatenate([run(batch.tensor(recipe)).argmax(1) for batch in pictures.batches(4)]))
    return np.load(path)
