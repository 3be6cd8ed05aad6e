"""`make arm-check`: the device install under emulation. It shows that answers are right, and nothing about speed."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fmx
from fmx.runtime.model_file import EDGE_MODEL
from tests import arm_system, shapes
from tests.helpers import Result, sample

pytestmark = pytest.mark.arm


@pytest.fixture(scope="module")
def root(wheel, tmp_path_factory):
    root = tmp_path_factory.mktemp("arm64")
    arm_system.unpack_debian(root)
    arm_system.install(root, f"{wheel}[cpu]")
    return root


@pytest.mark.parametrize("board", arm_system.BOARDS)
@pytest.mark.parametrize("form", ["bundled", "arm", "two stages"])
def test_the_answers_are_those_of_x86(root, shapes_files, board, form):
    model = EDGE_MODEL if form == "bundled" else shapes_files[form]
    Path("pictures").mkdir()
    for number, pixels in enumerate(sample().pictures.read(0, 12) if form == "bundled" else shapes.draw(60, 3)[0]):
        Image.fromarray(pixels).save(f"pictures/{number:02}.png")
    done = arm_system.run_python(root, board, "-m", "fmx", "infer", "pictures", "-m", model, "--json")
    assert done.returncode == 0, done.stderr
    emulated = Result(0, done.stdout, done.stderr).records
    native = fmx.Classifier(model, "cpu").predict(fmx.find_images("pictures"))
    assert [(each["label"], each.get("unknown")) for each in emulated] == [
        (each.label, each.unknown) for each in native
    ]
    np.testing.assert_allclose(
        [each["confidence"] for each in emulated], [each.confidence for each in native], atol=0.03
    )


def test_a_file_for_arm_runs_in_its_integer_kernels(root, shapes_files):
    script = (
        "import fmx, numpy, platform, sys\n"
        "kernels = fmx.Classifier(sys.argv[1]).session.kernels(numpy.zeros((1, 1, 32, 32), 'f'))\n"
        "print(platform.machine(), *(each.kind for each in kernels))"
    )
    machine, *kinds = arm_system.run_python(root, "Raspberry Pi 5", "-c", script, shapes_files["arm"]).stdout.split()
    assert machine == "aarch64" and kinds.count("QLinearConv") == 4 and "Conv" not in kinds
