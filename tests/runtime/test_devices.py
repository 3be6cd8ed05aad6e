"""The GPU paths, as far as they can be tested with no GPU. tests/test_gpu.py has the rest."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from fmx.core.machine import cpu_quotas
from fmx.runtime.doctor import ONE_CONVOLUTION
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.onnx_runtime import providers
from fmx.runtime.engines.onnx_runtime.bound_buffers import BoundBuffers
from fmx.runtime.model_file import ModelFile
from tests.helpers import save_colour_model, swatch

cpu_wheel_only = pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="a GPU wheel")


@cpu_wheel_only
@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
@pytest.mark.parametrize("command", [("infer", "x.png"), ("profile",), ("serve",), ("eval", "--data", ".")])
def test_a_named_device_is_binding(cli, colours, command, device):
    cli(*command, "-m", colours, "--device", device).assert_fails(f"cannot use {device}", "pip install")


@cpu_wheel_only
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_lands_on_the_cpu_is_refused(cli, colours, monkeypatch):
    monkeypatch.setattr(providers, "check_device", lambda _: None)
    cli("infer", "x.png", "-m", colours, "--device", "cuda").assert_fails("cannot use cuda")


@cpu_wheel_only
def test_auto_falls_back_and_says_so(cli):
    swatch("red", "red.png")
    result = cli("infer", "red.png", "-m", save_colour_model("gpu.onnx", target="cuda"))
    assert result.status == 0 and "falling back" in result.err and "CPUExecutionProvider" in result.err


@cpu_wheel_only
def test_doctor(cli):
    assert [(each["device"], each["works"]) for each in cli("doctor", "--json").records] == [
        ("cpu", True), ("openvino", True), ("cuda", False), ("tensorrt", False),
    ]  # fmt: skip
    text = "g (float[N,1,4,4] x) => (float[N,1,4,4] y) <float[1,1,1,1] w = {2}> { y = Conv(x, w) }"
    assert onnx.load_from_string(ONE_CONVOLUTION).graph == onnx.parser.parse_graph(text)


def test_both_wheels_get_the_cure(cli, colours, monkeypatch, tmp_path):
    for name in ("onnxruntime-1.32.0.dist-info", "onnxruntime_gpu-1.32.0.dist-info"):
        Path(name).mkdir()
    monkeypatch.setattr(ort, "__file__", str(tmp_path / "onnxruntime/__init__.py"))
    cli("infer", "x.png", "-m", colours).assert_fails("pip uninstall -y onnxruntime onnxruntime-gpu", "install one")


def test_engines_are_cached_by_weights_not_by_file_name():
    def options(gain):
        return providers.tensorrt_options(ModelFile.read(save_colour_model("model.onnx", gain=gain)), exact=False)

    first, other = options(10), options(11)
    assert first == options(10) and first["trt_engine_cache_path"] != other["trt_engine_cache_path"]
    assert (first["trt_profile_min_shapes"], first["trt_profile_max_shapes"]) == ("input:1x3x8x8", "input:256x3x8x8")
    assert (first["trt_fp16_enable"], first["trt_engine_cache_enable"]) == ("False", "True")


def test_bound_buffers_pad_to_a_few_sizes_and_see_each_new_input(colours):
    model = ModelFile.read(colours)
    buffers = BoundBuffers(ort.InferenceSession(colours), model, (1, 4, 16), "cpu")
    batches = [
        np.random.default_rng(n).random((size, 3, 8, 8), np.float32) for n, size in enumerate((3, 4, 2, 1, 9, 3))
    ]
    outputs = [buffers.run(batch) for batch in batches]
    for batch, output in zip(batches, outputs, strict=True):
        np.testing.assert_allclose(output, open_session(model, "cpu").run(batch), rtol=1e-6)
    assert sorted(buffers._slots) == [1, 4, 16]


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"cpu.max": "max 100000"}, []),
        ({"cpu.max": "50000 100000"}, [1]),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, [3]),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [2]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_threads_follow_a_containers_limit(tmp_path, files, quotas):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quotas(tmp_path, "0::/pod/app\n") == quotas
