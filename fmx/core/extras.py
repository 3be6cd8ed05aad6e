"""Turning a failed import into the pip line that mends it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from fmx.core.errors import FmxError

_MODULES = {
    "cpu": ("onnxruntime",),
    "export": (
        "torch",
        "torchvision",
        "timm",
        "onnx",
        "onnx_ir",
        "onnxscript",
        "onnxsim",
        "safetensors",
        "scipy",
        "matplotlib",
    ),
    "serve": ("granian", "starlette", "prometheus_client", "python_multipart"),
    "video": ("av",),
    "hf": ("transformers",),
    "ray": ("ray", "pyarrow", "pandas"),
}


@contextmanager
def explain_missing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        extra = next((extra for extra, modules in _MODULES.items() if module in modules), None)
        if extra is None:
            raise
        extras = [extra] if extra == "cpu" or find_spec("onnxruntime") else [extra, "cpu"]
        raise FmxError(f"{module} is not installed. Run: {install_line(','.join(extras))}") from error


def install_line(extras: str) -> str:
    """Name the place that this copy came from, since `fmx` on PyPI is not this project."""
    from importlib.metadata import distributions

    records = (found.read_text("direct_url.json") for found in distributions(name="fmx"))
    origin = json.loads(next(filter(None, records), "{}"))
    if not origin:
        return f'pip install ".[{extras}]" (in the fmx checkout)'
    vcs = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
    if origin.get("dir_info", {}).get("editable"):
        from urllib.request import url2pathname

        return f'pip install -e "{url2pathname(origin["url"].removeprefix("file://"))}[{extras}]"'
    return f'pip install "fmx[{extras}] @ {vcs}{origin["url"]}"'
