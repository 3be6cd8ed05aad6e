"""`make gpu-check`. These fail, not skip, where CUDA does not load."""

from importlib.util import find_spec

import numpy as np
import pytest

import fmx
from fmx.data.data_folders import SAMPLE
from fmx.export.parity import compare
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile
from tests.helpers import COLOURS, save_colour_model, swatch

pytestmark = pytest.mark.gpu
needs_tensorrt = pytest.mark.skipif(not find_spec("tensorrt_libs"), reason="needs the tensorrt extra")
DEVICES = ["cuda", pytest.param("tensorrt", marks=needs_tensorrt)]


def test_fp32_parity(googlenet):
    parity = fmx.verify(model=googlenet.path, device="cuda")
    assert parity.passed and parity.provider == "CUDAExecutionProvider"


@pytest.mark.parametrize("device", DEVICES)
def test_each_new_input_is_seen_at_every_batch_size(googlenet, device):
    model = ModelFile.read(googlenet.path)
    gpu, cpu = open_session(model, device), open_session(model, "cpu")
    for seed, size in enumerate((1, 1, 3, 4, 1, 17, 300)):
        batch = np.random.default_rng(seed).random((size, 1, 1, 1), np.float32) * random_batch(model, size)
        np.testing.assert_allclose(gpu.run(batch), cpu.run(batch), atol=0.05)


@pytest.mark.parametrize("device", DEVICES)
def test_optimized_files_pass_verification(small, device):
    fmx.optimize(small[1].path, SAMPLE, "gpu.onnx", max_drop=3, target=device)
    assert compare(small[0], open_session(ModelFile.read("gpu.onnx"), device)).passed


@needs_tensorrt
def test_two_checkpoints_under_one_name_get_their_own_engines():
    answers = [
        fmx.Classifier(save_colour_model("m.onnx", gain=gain), "tensorrt").predict(swatch("red")) for gain in (9, -9)
    ]
    assert [each[0].label == COLOURS[0] for each in answers] == [True, False]


def test_training_uses_cuda(cli):
    assert "on cuda" in cli("train", "--data", SAMPLE, "--arch", "resnet", "--epochs", 1).err
