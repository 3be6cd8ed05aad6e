"""The same ONNX file on OpenVINO's CPU plugin."""

import math
import sys
import threading
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from fmx.core.errors import ModelError
from fmx.core.extras import install_line
from fmx.runtime.engines.session import DeviceError, Kernel, Session
from fmx.runtime.model_file import CLOSE_CALLS

PROVIDER = "OpenVINO"

_GROUP, _PROFILED_RUNS = 8, 20


class OpenVinoSession(Session):
    """A fixed shape is much the fastest. So a batch runs in groups of one size, and what is left as single pictures."""

    provider, runs_callers_in_parallel = PROVIDER, False

    def _open(self) -> dict[int, Any]:
        self._lock, model = threading.Lock(), self.model
        self._single = model.fixed_batch or 1
        # One close call would take its whole group through a second stage.
        self._group = self._single if model.fixed_batch or (model.card and model.card.second_stage) else _GROUP
        return {self._single: self._request(self._single)}

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        if len(batch) in (self._single, self._group):
            return self._infer(batch)
        parts = np.split(batch, np.cumsum(self._sizes(len(batch)))[:-1])
        return [np.concatenate(each) for each in zip(*map(self._infer, parts), strict=True)]

    def _sizes(self, pictures: int) -> list[int]:
        groups, rest = divmod(pictures, self._group)
        return [self._group] * groups + [self._single] * math.ceil(rest / self._single)

    def _infer(self, part: np.ndarray) -> list[np.ndarray]:
        try:
            with self._lock:
                if len(part) not in self._native:
                    self._native[len(part)] = self._request(len(part))
                request = self._native[len(part)]
                request.infer(part, share_inputs=True, share_outputs=True)
                return [request.get_tensor(port.name).data.copy() for port in self.model.outputs]
        except RuntimeError as error:
            raise ModelError(self.model.path, f"failed on openvino: {_gist(error)}") from error

    def kernels(self, batch: np.ndarray) -> list[Kernel]:
        step = self._sizes(len(batch))[0]
        request, times = self._request(step, profiled=True), defaultdict(list)
        for _ in range(_PROFILED_RUNS):
            request.infer(self._as_fed(batch[:step]))
            for each in request.profiling_info:
                if each.status == each.Status.EXECUTED:
                    times[each.node_name, each.node_type, each.exec_type].append(1000 * each.real_time.total_seconds())
        calls = sum(self._sizes(len(batch))) / step
        return [
            Kernel(
                name.partition("/WithoutBiases")[0], kind, calls * float(np.median(ms)), not how.lower().endswith("8")
            )
            for (name, kind, how), ms in times.items()
        ]

    def _request(self, size: int, profiled: bool = False) -> Any:
        core, model = _core(), self.model
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self.threads, "PERF_COUNT": profiled}
        settings |= {"ENABLE_CPU_PINNING": False}  # or it would bind the caller's thread to one core
        if self.exact:  # by default it computes in bfloat16 where the CPU can
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        try:
            network = core.read_model(model.content)
            if size == 1:
                _fix_the_close_calls(network)
            network.reshape([size, *model.input_shape])
            return core.compile_model(network, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            raise DeviceError("openvino", _gist(error), "use --device cpu") from error


def _fix_the_close_calls(network: Any) -> None:
    """A single picture that reaches a second stage is its only row.

    If the rows can vary, OpenVINO is slower there, and more than doubles an INT8 transformer's errors.
    """
    from openvino import opset13

    for gate in (each for each in network.get_ops() if each.get_type_name() == "If"):
        for node in gate.get_then_body().get_ops():
            if node.get_friendly_name().startswith(f"{CLOSE_CALLS}NonZero"):
                node.output(0).replace(opset13.constant(np.zeros((2, 1), np.int64)).output(0))


@cache
def _core() -> Any:
    if not find_spec("openvino"):
        raise DeviceError("openvino", "it is not installed", f"run {install_line('openvino')}")
    # OpenVINO reports its import to Intel, unless its telemetry package fails to load.
    is_blocked_here = "openvino_telemetry" not in sys.modules
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if is_blocked_here:
            del sys.modules["openvino_telemetry"]
    return openvino.Core()


def _gist(error: Exception) -> str:
    """OpenVINO puts the source locations first."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:400]
