"""`make install-check`: the built wheel in empty environments, outside the checkout."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT, Result

pytestmark = pytest.mark.install

PICTURE = ROOT / "artifacts/sample.png"


def install(folder, *requirements):
    """Return a function that runs the installed command."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q"]
    subprocess.run([*pip, *requirements], check=True)

    def command(*arguments):
        done = subprocess.run([folder / "bin/fmx", *arguments], capture_output=True, text=True)
        return Result(done.returncode, done.stdout, done.stderr)

    return command


def test_the_cpu_extra_is_small_and_classifies_at_once(wheel, tmp_path):
    fmx = install(tmp_path / "env", f"{wheel}[cpu]")
    files = [path for path in (tmp_path / "env").rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_size for path in files) < 250e6
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    assert fmx("infer", PICTURE, "--json").records[0]["label"] == "Ankle boot"
    assert fmx("profile", "--seconds", "0.05", "--html", "page.html").status == 0
    assert fmx("inspect", "--json").records[0]["flops"] > 0
    fmx("export").assert_fails("pip install", f"fmx[export] @ {wheel.as_uri()}")


def test_the_real_gpu_wheel_never_falls_back_unasked(wheel, tmp_path):
    """The bare wheel has no CUDA libraries, and still lists the CUDA and TensorRT providers."""
    fmx = install(tmp_path / "env", wheel, "onnxruntime-gpu")
    works = {each["device"]: each["works"] for each in map(json.loads, fmx("doctor", "--json").out.splitlines())}
    if works["cuda"]:
        pytest.skip("CUDA loads on this machine")
    assert works == {"cpu": True, "openvino": False, "cuda": False, "tensorrt": False}
    for device in ("cuda", "tensorrt"):
        result = fmx("infer", PICTURE, "--device", device)
        result.assert_fails(f"cannot use {device}")
        assert result.out == ""
    assert fmx("infer", PICTURE, "--json").records[0]["label"] == "Ankle boot"
    install(tmp_path / "env", "onnxruntime")("infer", PICTURE).assert_fails("both installed")
