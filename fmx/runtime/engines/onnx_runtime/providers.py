"""Opening an ONNX Runtime session on exactly the provider that was asked for."""

import contextlib
import ctypes
import hashlib
import io
import os
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import onnxruntime as ort

from fmx.core.errors import FmxError, first_line
from fmx.core.extras import install_line
from fmx.core.files import cache_folder
from fmx.core.machine import is_arm
from fmx.runtime.engines.session import DeviceError
from fmx.runtime.model_file import ModelFile

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}

Options = dict[str, str]


def ort_message(error: BaseException) -> str:
    """Drop the status code and the C++ source locations from one of ONNX Runtime's errors."""
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ (.*?\)( const)? )?|\[with .*?\] "
    return first_line(RuntimeError(re.sub(noise, "", " ".join(str(error).split()))))


def cuda_options(nhwc: bool, exact: bool, graphs: bool) -> Options:
    # TF32 rounds products to 10 bits: right for speed, wrong for checking FP32 parity.
    switches = {"prefer_nhwc": nhwc, "use_tf32": not exact, "enable_cuda_graph": graphs}
    return {name: str(int(value)) for name, value in switches.items()}


def tensorrt_options(model: ModelFile, exact: bool, batch: int) -> Options:
    precision = model.card.precision if model.card else "fp32"
    options = {"trt_fp16_enable": str(precision != "fp32"), "trt_int8_enable": str(precision == "int8")}
    # TensorRT's own cache key ignores the weights' values.
    key = hashlib.sha256(repr((options, exact, batch, ort.__version__)).encode()).hexdigest()[:12]
    folder = str(cache_folder("tensorrt") / f"{model.sha256}-{key}")
    for kind in ("engine", "timing"):
        options |= {f"trt_{kind}_cache_enable": "True", f"trt_{kind}_cache_path": folder}
    return options


def open_native(
    model: ModelFile,
    device: str,
    options: ort.SessionOptions,
    nhwc: bool = False,
    exact: bool = False,
    graphs: bool = False,
    batch: int = 1,
) -> ort.InferenceSession:
    providers: list[tuple[str, Options]] = [(PROVIDERS[device], {})]
    disabled = []
    if device != "cpu":
        providers = [(PROVIDERS["cuda"], cuda_options(nhwc, exact, graphs))]
    if device == "tensorrt":
        providers.insert(0, (PROVIDERS[device], tensorrt_options(model, exact, batch)))
        Path(providers[0][1]["trt_engine_cache_path"]).mkdir(parents=True, exist_ok=True)
        disabled = ["WeightBiasQuantization"]  # it would turn float biases into int32, which TensorRT refuses
    try:
        session = ort.InferenceSession(
            model.content, options, providers, enable_fallback=False, disabled_optimizers=set(disabled)
        )
    except Exception as error:
        if device == "cpu":
            raise FmxError(f"ONNX Runtime cannot load {model.path}: {ort_message(error)}") from error
        raise DeviceError(device, ort_message(error), "see fmx doctor") from error
    if session.get_providers()[0] != PROVIDERS[device]:
        raise DeviceError(device, "ONNX Runtime could not load its provider's libraries", f"run {_install(device)}")
    return session


def check_device(device: str) -> None:
    """Raise the first thing that stops a GPU provider from loading."""
    if sys.platform == "darwin":
        raise DeviceError(device, "ONNX Runtime has no GPU wheel for macOS", "use --device cpu")
    if PROVIDERS[device] not in ort.get_available_providers():
        if device == "tensorrt" and is_arm():
            cure = "use --device cuda, or the trtexec line that fmx inspect prints"
            raise DeviceError(device, "PyPI's onnxruntime-gpu for Arm has no TensorRT provider", cure)
        cure = f"run pip uninstall -y onnxruntime, then {_install(device)}"
        raise DeviceError(device, "the installed onnxruntime has no such provider", cure)
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(device, "there is no NVIDIA driver", "install one, or use --device cpu") from error
    if status := driver.cuInit(0):
        cure = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise DeviceError(device, f"the NVIDIA driver finds no usable GPU (CUDA error {status})", cure)
    _preload_cuda()
    if device == "tensorrt":
        _preload_tensorrt()


def _install(device: str) -> str:
    return install_line("gpu,tensorrt" if device == "tensorrt" else "gpu")


@cache
def _preload_cuda() -> None:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its failures among our results
        ort.preload_dlls()


@cache
def _preload_tensorrt() -> None:
    """Load TensorRT from its pip package if there is one, since ONNX Runtime looks only on the system's path."""
    package = find_spec("tensorrt_libs")
    folder = Path(package.origin).parent if package and package.origin else Path()
    try:
        for library in _windows_libraries(folder) if sys.platform == "win32" else _unix_libraries(folder):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise DeviceError("tensorrt", f"TensorRT 10 does not load ({error})", f"run {_install('tensorrt')}") from error


def _unix_libraries(folder: Path) -> list[Path]:
    return [folder / f"lib{name}.so.10" for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser")]


def _windows_libraries(folder: Path) -> list[Path]:
    """Python ignores PATH when it loads a library, and TensorRT asks for its builder's resources by bare name."""
    folders = [*([folder] if folder != Path() else []), *map(Path, os.get_exec_path())]
    main = next((path for each in folders if (path := each / "nvinfer_10.dll").is_file()), None)
    if main is None:
        raise OSError("nvinfer_10.dll is in no tensorrt_libs package, and not on PATH")
    others = (each for pattern in ("nvinfer_*.dll", "nvonnxparser*.dll") for each in sorted(main.parent.glob(pattern)))
    return list(dict.fromkeys([main, *others]))
