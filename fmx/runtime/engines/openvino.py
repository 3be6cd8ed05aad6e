"""The same ONNX file on OpenVINO's CPU plugin."""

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

PROVIDER = "OpenVINO"

_PROFILED_RUNS = 20


class OpenVinoSession(Session):
    """Compiles for one picture, since a fixed shape is much the fastest, and runs a batch as so many pictures."""

    provider, largest_batch, runs_callers_in_parallel = PROVIDER, 1, False

    def _open(self) -> Any:
        self._lock = threading.Lock()
        return self._request(profiled=False)

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        try:
            with self._lock:
                self._input[...] = batch
                self._native.infer(share_outputs=True)
                return [self._native.get_tensor(port.name).data.copy() for port in self.model.outputs]
        except RuntimeError as error:
            raise ModelError(self.model.path, f"failed on openvino: {_gist(error)}") from error

    @property
    def _input(self) -> np.ndarray:
        return self._native.get_input_tensor().data

    def kernels(self, batch: np.ndarray) -> list[Kernel]:
        request, times = self._request(profiled=True), defaultdict(list)
        step = self.model.fixed_batch or 1
        for _ in range(_PROFILED_RUNS):
            request.infer(self._as_fed(batch[:step]))
            for each in request.profiling_info:
                if each.status == each.Status.EXECUTED:
                    times[each.node_name, each.node_type, each.exec_type].append(1000 * each.real_time.total_seconds())
        calls = -(-len(batch) // step)
        return [
            Kernel(
                name.partition("/WithoutBiases")[0], kind, calls * float(np.median(ms)), not how.lower().endswith("8")
            )
            for (name, kind, how), ms in times.items()
        ]

    def _request(self, profiled: bool) -> Any:
        core, model = _core(), self.model
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self.threads, "PERF_COUNT": profiled}
        settings |= {"ENABLE_CPU_PINNING": False}  # or it would bind the caller's thread to one core
        if self.exact:  # by default it computes in bfloat16 where the CPU can
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        try:
            network = core.read_model(model.content)
            network.reshape([model.fixed_batch or 1, *model.input_shape])
            return core.compile_model(network, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            raise DeviceError("openvino", _gist(error), "use --device cpu") from error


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
