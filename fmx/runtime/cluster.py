"""Scoring pictures on Ray Data, with one Classifier in each worker."""

import contextlib
import logging
import os
import pkgutil
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import Any
from unittest import mock

import msgspec
import numpy as np

from fmx.core.card import Card
from fmx.core.errors import FmxError, first_line
from fmx.core.extras import install_line
from fmx.core.machine import environment, usable_cpus
from fmx.core.progress import log
from fmx.runtime.classifier import Classifier, Outcome, Prediction
from fmx.runtime.engines.devices import wants_gpu
from fmx.runtime.engines.session import GPU_DEVICES
from fmx.runtime.model_file import ModelFile

_PATHS_PER_TASK = 256
_IN_TRANSIT = tuple[Prediction | None, str | None, bool]


class _Worker:
    def __init__(self, content: Any, card: Card, device: str, threads: int, top_k: int) -> None:
        import ray

        model = ModelFile.from_bytes(ray.get(content[0]), "the model").with_card(card)
        self._classifier, self._top_k = Classifier(model, device, threads), top_k

    def __call__(self, rows: dict[str, np.ndarray]) -> dict[str, list[Any]]:
        paths = [os.fsdecode(path) for joined in rows["paths"] for path in joined.split(b"\0")]
        outcomes = self._classifier.stream(paths, self._top_k)
        answers = [(each.prediction, each.error, each.reframed) for each in outcomes]
        return {
            "task": rows["task"].tolist(),
            "answers": [msgspec.json.encode(answers)],
            "provider": [self._classifier.provider],
        }


def stream_on_ray(
    classifier: Classifier, paths: Iterable[str], address: str, top_k: int = 5, device: str = "auto", threads: int = 1
) -> Generator[Outcome, None, None]:
    """Yield what `classifier.stream` would, without the pixels. Every node must see the files at the same paths."""
    names = list(paths)
    tasks = [names[start : start + _PATHS_PER_TASK] for start in range(0, len(names), _PATHS_PER_TASK)]
    if not tasks:
        return
    with _connected(address) as ray:
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if wants_gpu(classifier.model, device) else 0
        if device in GPU_DEVICES and not gpus:
            raise FmxError(f"cannot use {device}: the Ray cluster has no GPU")
        workers = max(1, min(len(tasks), gpus or int(resources.get("CPU", 1)) // threads))
        rows = [
            {"task": n, "paths": b"\0".join(os.fsencode(os.path.abspath(p)) for p in task)}
            for n, task in enumerate(tasks)
        ]
        scored = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            _Worker,
            fn_constructor_args=([ray.put(classifier.model.content)], classifier.card, device, threads, top_k),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            batch_size=1,
            num_cpus=min(threads, resources.get("CPU", 1)),
            num_gpus=min(gpus, 1),
        )
        # Tasks finish in any order, and Ray runs a killed worker's tasks again.
        finished, due, providers = {}, 0, set()
        for row in scored.iter_rows():
            if row["provider"] not in providers:
                providers.add(row["provider"])
                log.info(f"Ray workers run it on {row['provider']}")
            finished[row["task"]] = row["answers"]
            while due in finished:
                answers = msgspec.json.decode(finished.pop(due), type=list[_IN_TRANSIT])
                for path, (prediction, error, reframed) in zip(tasks[due], answers, strict=True):
                    yield Outcome(path, prediction, None, error, reframed)
                due += 1


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    switches = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        if "ray" in sys.modules:
            raise FmxError("ray is already imported, so a local cluster would be open to the network; pass an address")
        # Ray reads this on import. Without it, a local cluster listens on every interface.
        switches["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        settings |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_cpus": usable_cpus()}
    with environment(switches):
        import ray
        import ray.data

        try:
            # Even with the dashboard and usage statistics off, Ray's API server asks cloud metadata addresses where it
            # runs. No setting stops that, and Ray Data does not need the server.
            with (
                patched("ray._private.node.Node.start_api_server", mock.Mock()),
                contextlib.redirect_stdout(sys.stderr),
            ):
                ray.init(address, **settings)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise FmxError(f"cannot connect to Ray at {address}: {first_line(error)}") from error
        try:
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            with patched("ray._private.worker.print_to_stdstream", _log_worker_report):
                yield ray
        except ray.exceptions.RayError as error:
            raise FmxError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
        finally:
            ray.shutdown()


def patched(name: str, replacement: object) -> contextlib.AbstractContextManager[object]:
    """Replace a private part of Ray, or refuse a release that no longer has it."""
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise FmxError(
            f"this release of Ray has no {name}, which fmx must replace. Run: {install_line('ray')}"
        ) from error
    return mock.patch(name, replacement)


def _log_worker_report(report: dict[str, Any], **_: object) -> None:
    """Ray would print its reports of dead workers on standard output, among the results."""
    log.warning(" ".join(report["lines"])[:200])
