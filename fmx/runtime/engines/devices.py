"""Choosing the engine for a device, and the device for a model."""

from fmx.core.errors import FmxError
from fmx.core.progress import log
from fmx.runtime.engines.session import GPU_DEVICES, DeviceError, Session
from fmx.runtime.model_file import ModelFile

DEVICES = ("cpu", "openvino", "cuda", "tensorrt")


def open_session(
    model: ModelFile, device: str = "auto", threads: int | None = None, nhwc: bool | None = None, exact: bool = False
) -> Session:
    """A named device is binding; only `auto` falls back, and says so."""
    if device != "auto" and device not in DEVICES:
        raise FmxError(f"unknown device {device!r}; choose auto, {', '.join(DEVICES)}")
    if threads is not None and threads < 1:
        raise FmxError(f"threads must be at least 1, not {threads}")
    for preferred in _preferred_devices(model) if device == "auto" else ():
        try:
            return _engine(preferred)(model, preferred, threads, nhwc, exact)
        except DeviceError as error:
            log.warning(f"falling back, as fmx {error}")
    device = "cpu" if device == "auto" else device
    return _engine(device)(model, device, threads, nhwc, exact)


def wants_gpu(model: ModelFile, device: str) -> bool:
    """Say, without a session, whether one would be on a GPU if the machine has any."""
    if device != "auto":
        return device in GPU_DEVICES
    from fmx.runtime.engines.onnx_runtime.wheels import has_gpu_wheel

    return has_gpu_wheel() and any(each in GPU_DEVICES for each in _preferred_devices(model))


def _engine(device: str) -> type[Session]:
    if device == "openvino":
        from fmx.runtime.engines.openvino import OpenVinoSession

        return OpenVinoSession
    from fmx.runtime.engines.onnx_runtime.session import OnnxRuntimeSession

    return OnnxRuntimeSession


def _preferred_devices(model: ModelFile) -> tuple[str, ...]:
    from fmx.runtime.engines.onnx_runtime.wheels import has_gpu_wheel

    target, precision = (model.card.target, model.card.precision) if model.card else ("cpu", "fp32")
    if target == "tensorrt" and precision != "int8":
        return ("tensorrt", "cuda")
    if target not in ("cpu", "arm"):
        return (target,)
    # CUDA has no INT8 convolution, and a TensorRT engine takes minutes to build.
    return ("cuda",) if has_gpu_wheel() and precision != "int8" else ()
