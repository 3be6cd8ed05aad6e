"""Latency and throughput of models, side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from fmx.core.card import Preprocessing
from fmx.core.errors import FmxError, ImageError
from fmx.core.files import StrPath, existing_file
from fmx.core.machine import describe_machine
from fmx.core.progress import log, progress_bar
from fmx.data.data_folders import SAMPLE_PICTURE, open_dataset
from fmx.data.preprocess import decode, fit, to_tensor
from fmx.profiler.cold_start import cold_start
from fmx.profiler.layers import LayerCost, profile_layers
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import Session, random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.stages import with_margin, with_stand_ins
from fmx.runtime.timing import Timing, in_rotation, take_turns

MAX_BATCH = 1024
_REAL_PICTURES = 256


@dataclass(frozen=True)
class Measurement:
    """Times are for a whole batch. The `_ms` stages are None for a model with no preprocessing."""

    model: str
    provider: str
    batch: int
    threads: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    images_per_second: float
    images_per_second_spread: float  # deviation between turns
    cold_start_ms: float
    peak_memory_mb: float | None
    machine: str
    decode_ms: float | None = None
    preprocess_ms: float | None = None
    copy_ms: float | None = None
    inference_ms: float | None = None
    end_to_end_ms: float | None = None
    layers: list[LayerCost] = field(default_factory=list)
    samples_ms: list[float] = field(default_factory=list, repr=False)


def profile(
    models: Sequence[StrPath | None] = (None,),
    batches: Sequence[int] = (1, 16),
    *,
    devices: Sequence[str] = ("auto",),
    threads: Sequence[int | None] = (None,),
    seconds: float = 1.5,
    layers: bool = False,
    picture: StrPath = SAMPLE_PICTURE,
    data: StrPath | None = None,
) -> list[Measurement]:
    """Measure every combination for about `seconds`, in turns. `picture` is used for the end-to-end times.

    A file of two stages is timed on the pictures in `data`, or else on stand-ins that go on as often as real ones did.
    """
    if not all(1 <= batch <= MAX_BATCH for batch in batches):
        raise FmxError(f"batch sizes must be from 1 to {MAX_BATCH}")
    encoded = existing_file(picture, "picture").read_bytes()
    inputs = dict(_with_inputs(ModelFile.read(path), data) for path in models)
    sessions = [open_session(*settings) for settings in product(inputs, devices, threads)]
    try:
        decode(encoded, Preprocessing(channels=1, size=(1, 1)))
    except ImageError as error:
        raise FmxError(f"{picture}: {error}") from error
    for session in sessions:
        log.info(f"model {session.model.path} on {session.provider}")
    cases = list(product(sessions, dict.fromkeys(batches)))
    with progress_bar("Profiling", 2) as advance:
        runs = {(session, batch): in_rotation(session.run, inputs[session.model], batch) for session, batch in cases}
        measurements = []
        for (session, batch), timing in take_turns(runs, seconds, advance).items():
            costs = _layer_costs(session, batch) if layers else []
            measurements.append(_measurement(session, batch, timing, _stages(session, batch, encoded, timing), costs))
            advance(1 / len(cases))
    return measurements


def _with_inputs(model: ModelFile, data: StrPath | None) -> tuple[ModelFile, np.ndarray]:
    card = model.card
    if card is None or card.second_stage is None or card.preprocessing is None:
        return with_stand_ins(model)
    if data is None:
        log.info(
            f"{model.path}: {card.second_stage.share:.0%} of inputs go on to its second stage; --data uses real ones"
        )
        return with_stand_ins(model)
    pictures = open_dataset(data, "test", card.task == "multi-label").shuffled().select(slice(_REAL_PICTURES))
    return model, pictures.readable().tensor(card.preprocessing)


def _measurement(
    session: Session, batch: int, timing: Timing, stages: dict[str, float], layers: list[LayerCost]
) -> Measurement:
    rates = batch * timing.calls_per_second
    cold_start_ms, peak_memory_mb = cold_start(session, batch)
    return Measurement(
        model=str(session.model.path),
        provider=session.provider,
        batch=batch,
        threads=session.threads,
        p50_ms=timing.p50_ms,
        p90_ms=timing.percentile_ms(90),
        p99_ms=timing.percentile_ms(99),
        images_per_second=float(np.median(rates)),
        mean_ms=float(timing.milliseconds.mean()),
        images_per_second_spread=float(rates.std()),
        cold_start_ms=cold_start_ms,
        peak_memory_mb=peak_memory_mb,
        machine=describe_machine(),
        **stages,
        layers=layers,
        samples_ms=timing.milliseconds.tolist(),
    )


def _layer_costs(session: Session, batch: int) -> list[LayerCost]:
    """Of a file of two stages, these are the costs of the slowest picture."""
    model = with_margin(session.model, np.inf)
    return profile_layers(open_session(model, session.device, session.threads), random_batch(model, batch))


def _stages(session: Session, batch: int, encoded: bytes, model_timing: Timing) -> dict[str, float]:
    """Time each step from file bytes to logits, one after another, with no overlap."""
    recipe = session.model.card.preprocessing if session.model.card else None
    if recipe is None:
        return {}
    images = [decode(encoded, recipe)] * batch

    def end_to_end() -> None:
        session.run(to_tensor([fit(decode(encoded, recipe), recipe).pixels for _ in range(batch)], recipe))

    steps: dict[str, Callable[[], object]] = {
        "decode_ms": lambda: [decode(encoded, recipe) for _ in range(batch)],
        "preprocess_ms": lambda: to_tensor([fit(image, recipe).pixels for image in images], recipe),
        "end_to_end_ms": end_to_end,
    }
    if upload := session.uploader(random_batch(session.model, batch)):
        steps["copy_ms"] = upload
    # The CPU provider reads the batch where it lies.
    stages = {"copy_ms": 0.0} | {name: take_turns({name: step}, 0.1)[name].p50_ms for name, step in steps.items()}
    return stages | {"inference_ms": model_timing.p50_ms - stages["copy_ms"]}
