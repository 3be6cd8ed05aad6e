"""A model in an ONNX Runtime session."""

import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from fmx.core.errors import FmxError, ModelError
from fmx.core.machine import environment
from fmx.runtime.engines.onnx_runtime.gpu_runner import GPU_THREAD, GpuRunner
from fmx.runtime.engines.onnx_runtime.providers import PROVIDERS, check_device, open_native, ort_message
from fmx.runtime.engines.onnx_runtime.wheels import check_single_wheel
from fmx.runtime.engines.session import GPU_BATCHES, DeviceError, Kernel, Session, random_batch

_TRACED_RUNS, _WARM_UP_RUNS = 20, 3
_KERNEL_DECORATIONS = r"^fused |(_kernel_time|_nchwc|_nhwc|_quant|_bn|_mul|_token_\d+|/\w+Fusion/?)+$"


class OnnxRuntimeSession(Session):
    def _open(self) -> ort.InferenceSession | GpuRunner:
        check_single_wheel()
        ort.disable_telemetry_events()
        self.provider = PROVIDERS[self.device]
        self._output_names = [port.name for port in self.model.outputs]
        return self._open_gpu() if self.is_gpu else open_native(self.model, self.device, self._options())

    def _reopen_after_fork(self) -> ort.InferenceSession:
        return super()._reopen_after_fork() if self.is_gpu else self._open()

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        try:
            if self.is_gpu:
                return self._native.run(batch)
            return self._native.run(self._output_names, {self.model.input.name: batch})
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            raise ModelError(self.model.path, f"failed on {self.device}: {ort_message(error)}") from error

    def uploader(self, batch: np.ndarray) -> Callable[[], None] | None:
        if not self.is_gpu or len(batch) > (self.model.fixed_batch or GPU_BATCHES[-1]):
            return None
        return partial(self._native.upload, self._as_fed(batch))

    def kernels(self, batch: np.ndarray) -> list[Kernel]:
        runs = defaultdict(list)
        fed = self._as_fed(batch[: self.model.fixed_batch])
        for event in GPU_THREAD.submit(self._trace, fed).result() if self.is_gpu else self._trace(fed):
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                runs[event["name"]].append(event)
        kernels = []
        for name, events in runs.items():
            details, steady = events[0]["args"], events[_WARM_UP_RUNS:] or events
            provider = details["provider"]
            kernel = Kernel(
                name=re.sub(_KERNEL_DECORATIONS, "", name),
                kind=details["op_name"],
                ms=float(np.median([event["dur"] for event in steady])) / 1000,
                is_float="float" in (details.get("output_type_shape") or [{}])[0],
                elsewhere="" if provider == self.provider else provider.removesuffix("ExecutionProvider"),
            )
            kernels.append(kernel)
        return kernels

    def _trace(self, batch: np.ndarray) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            options = self._options()
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder) / "trace")
            traced = open_native(self.model, self.device, options, self.nhwc, batch=len(batch))
            for _ in range(_TRACED_RUNS):
                traced.run(None, {self.model.input.name: batch})
            return json.loads(Path(traced.end_profiling()).read_bytes())

    def _options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = 4  # failures come back as exceptions
        options.intra_op_num_threads = self.threads
        # By default its threads keep their cores busy for 70 ms after a run, which at a camera's pace is always.
        # If they slept at once, waking them would take a fifth of a small network's time.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "500")
        options.add_session_config_entry("session.intra_op.spin_backoff_max", "8")
        if self.model.card and self.model.card.target == "arm":  # its 8-bit weights would overflow x86 without VNNI
            options.add_session_config_entry("session.x64quantprecision", "1")
        folder = os.fsencode(self.model.path.parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return options

    def _open_gpu(self) -> GpuRunner:
        check_device(self.device)
        model = self.model
        sizes = (model.fixed_batch,) if model.fixed_batch else GPU_BATCHES
        runner = GpuRunner(model, self._open_for_size, sizes, "cuda", graphs=self.device == "cuda")
        try:
            runner.run(self._as_fed(random_batch(model, 1)))  # cuDNN loads only now
        except FmxError:
            raise
        except Exception as error:
            raise DeviceError(self.device, ort_message(error), "see fmx doctor") from error
        return runner

    def _open_for_size(self, size: int, graphs: bool) -> ort.InferenceSession:
        session = open_native(self.model, self.device, self._options(), self.nhwc, self.exact, graphs, size)
        if self.device == "tensorrt":
            # The first run builds the engine. TensorRT's provider has no option for TF32, but reads this meanwhile.
            with environment({"NVIDIA_TF32_OVERRIDE": "0"} if self.exact else {}):
                session.run(None, {self.model.input.name: self._as_fed(random_batch(self.model, size))})
        return session
