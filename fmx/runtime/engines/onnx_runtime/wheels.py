"""Which onnxruntime wheels are installed."""

from pathlib import Path

import onnxruntime as ort

from fmx.core.errors import FmxError

_WHEELS = ("onnxruntime", "onnxruntime_gpu")


def installed_wheels() -> list[str]:
    # A glob beside the package costs far less than importing importlib.metadata.
    site = Path(ort.__file__).parent.parent
    return [name for name in _WHEELS if any(site.glob(f"{name}-*.dist-info"))]


def check_single_wheel() -> None:
    if len(installed_wheels()) > 1:
        raise FmxError(
            "onnxruntime and onnxruntime-gpu are both installed, and they overwrite each other's files. "
            "Remove both (pip uninstall -y onnxruntime onnxruntime-gpu), then install one"
        )


def has_gpu_wheel() -> bool:
    return "CUDAExecutionProvider" in ort.get_available_providers()
