"""The GPU paths, as far as they can be tested with no GPU. tests/test_gpu.py has the rest."""

import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from fmx.core.machine import cpu_quotas
from fmx.core.progress import log
from fmx.runtime.doctor import TEST_MODEL
from fmx.runtime.engines.devices import open_session, wants_gpu
from fmx.runtime.engines.onnx_runtime import providers
from fmx.runtime.engines.onnx_runtime.gpu_runner import GpuRunner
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
    monkeypatch.setattr("fmx.runtime.engines.onnx_runtime.session.check_device", lambda _: None)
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
    text = "g (float[N,1,4,4] x) => (float[N,1,4,4] y) <float[1,1,1,1] w = {2}> { %s }"
    text %= "c = Conv(x, w) s = Sin(c) y = Add(s, x)"
    assert onnx.load_from_string(TEST_MODEL).graph == onnx.parser.parse_graph(text)


def test_both_wheels_get_the_cure(cli, colours, monkeypatch, tmp_path):
    for name in ("onnxruntime-1.32.0.dist-info", "onnxruntime_gpu-1.32.0.dist-info"):
        Path(name).mkdir()
    monkeypatch.setattr(ort, "__file__", str(tmp_path / "onnxruntime/__init__.py"))
    cli("infer", "x.png", "-m", colours).assert_fails("pip uninstall -y onnxruntime onnxruntime-gpu", "install one")


def test_engines_are_cached_by_weights_not_by_file_name():
    def options(gain, batch=1):
        return providers.tensorrt_options(ModelFile.read(save_colour_model("model.onnx", gain=gain)), False, batch)

    first = options(10)
    assert first == options(10)
    assert len({each["trt_engine_cache_path"] for each in (first, options(11), options(10, batch=4))}) == 3
    assert not [name for name in first if "profile" in name]  # with one, every part of a split graph needs one
    assert (first["trt_fp16_enable"], first["trt_engine_cache_enable"]) == ("False", "True")


def runner_on_the_cpu(path, opened, fails_with_graphs=()):
    def open_for(size, graphs):
        opened.append((size, graphs, threading.get_ident()))
        if graphs and size in fails_with_graphs:
            raise RuntimeError("operation failed due to a previous error during capture")
        return ort.InferenceSession(path)

    return GpuRunner(ModelFile.read(path), open_for, (1, 4, 16), "cpu", graphs=True)


def test_each_padded_size_has_a_session_that_sees_each_new_input(colours):
    opened = []
    runner, expected = runner_on_the_cpu(colours, opened), open_session(ModelFile.read(colours), "cpu").run
    batches = [
        np.random.default_rng(n).random((size, 3, 8, 8), np.float32) for n, size in enumerate((3, 4, 2, 1, 9, 3))
    ]
    for batch, (output,) in zip(batches, [runner.run(batch) for batch in batches], strict=True):
        np.testing.assert_allclose(output, expected(batch), rtol=1e-6)
    assert [size for size, _, _ in opened] == [4, 1, 16]


def test_a_spoilt_capture_is_survived_and_reported_and_all_models_share_one_thread(colours, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    opened, ones = [], np.ones((4, 3, 8, 8), np.float32)
    spoilt, other = runner_on_the_cpu(colours, opened, fails_with_graphs=[4]), runner_on_the_cpu(colours, opened)
    assert [runner.run(ones[:n])[0].sum() for runner, n in ((spoilt, 1), (spoilt, 4), (other, 1))] == [30, 120, 30]
    assert [each[:2] for each in opened] == [(1, True), (4, True), (4, False), (1, True)]
    assert len({thread for _, _, thread in opened}) == 1 and "without CUDA graphs" in caplog.text


def test_nothing_is_captured_beside_pytorch(colours, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    runner_on_the_cpu(colours, opened := []).run(np.ones((1, 3, 8, 8), np.float32))
    assert opened[0][:2] == (1, False)


@pytest.mark.parametrize(("precision", "flags"), [("fp32", ""), ("fp16", " --fp16"), ("int8", " --int8 --fp16")])
def test_the_trtexec_line_fits_the_file(cli, precision, flags):
    lines = cli("inspect", "-m", save_colour_model("m.onnx", target="tensorrt", precision=precision)).out.splitlines()
    command = "trtexec --onnx=m.onnx --saveEngine=m.engine --shapes=input:1x3x8x8"
    assert lines[-2:] == [f"TensorRT 10: {command}{flags}", f"TensorRT 11: {command}"]


@cpu_wheel_only
def test_a_jetson_is_not_told_to_install_what_does_not_exist(cli, colours, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    result = cli("infer", "x.png", "-m", colours, "--device", "tensorrt")
    result.assert_fails("--device cuda", "trtexec")
    assert "pip install" not in result.err


def test_on_windows_every_tensorrt_library_is_found_through_path(monkeypatch, tmp_path):
    names = ["nvinfer_10.dll", "nvinfer_builder_resource_10.dll", "nvinfer_plugin_10.dll", "nvonnxparser_10.dll"]
    for name in names:
        Path(name).touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert providers._windows_libraries(Path()) == [tmp_path / name for name in names]


@cpu_wheel_only
def test_ray_takes_no_gpu_that_the_wheel_cannot_use():
    model = ModelFile.read(save_colour_model("m.onnx", target="cuda"))
    assert [wants_gpu(model, device) for device in ("auto", "cpu", "cuda")] == [False, False, True]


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


def test_threads_wait_briefly_for_the_next_run_and_then_rest(colours):
    options = open_session(ModelFile.read(colours), "cpu", threads=2)._native.get_session_options()
    assert 100 <= int(options.get_session_config_entry("session.intra_op.spin_duration_us")) <= 1000
