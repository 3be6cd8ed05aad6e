"""A library call leaves its host as it found it, and takes pictures however the host holds them."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fmx
from fmx.data.picture_streams import take_pictures
from tests.helpers import COLOURS, colour_folders, swatch

HOST = """
import os, signal, threading, warnings, torch, fmx
from PIL import Image
fmx.train, fmx.serve, fmx.export_checkpoint  # loading other libraries may add filters of theirs

def state():
    filters = [each for each in warnings.filters if "PIL" in repr(each) or "Bomb" in repr(each)]
    random = torch.get_rng_state().tolist()
    return Image.MAX_IMAGE_PIXELS, filters, random, torch.get_num_threads(), signal.getsignal(signal.SIGTERM)

assert Image.MAX_IMAGE_PIXELS < 1e8 and not state()[1]
torch.set_num_threads(3)
before = state()
fmx.train("data", "m.pth", fmx.TrainSettings(arch="resnet", width=0.25, size=8, epochs=1, threads=1))
fmx.export_checkpoint("m.pth", "m.onnx")

def stop_once_started():
    while signal.getsignal(signal.SIGTERM) is before[-1]:
        threading.Event().wait(0.05)
    os.kill(os.getpid(), signal.SIGTERM)

threading.Thread(target=stop_once_started, daemon=True).start()
fmx.serve("m.onnx", port=0)
assert state() == before
"""

FORK = """
import os, sys, time, fmx
classifier = fmx.Classifier(sys.argv[1], threads=2)
assert len(classifier.predict(["red.png"] * 9)) == 9
time.sleep(1)  # until its threads sleep
for uses_it in (True, False):
    if not (child := os.fork()):
        sys.exit(uses_it and classifier.predict("red.png")[0].label != "red")
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script, *arguments):
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, timeout=120)


def test_training_exporting_and_serving_change_nothing():
    colour_folders("data", count=4)
    run(HOST)


def test_optimizing_without_pruning_loads_no_pytorch(colours):
    script = (
        "import sys, fmx; fmx.optimize(sys.argv[1], 'data', 'o.onnx', prune=False); assert 'torch' not in sys.modules"
    )
    colour_folders("data", count=12)
    run(script, colours)


def test_a_forked_child_classifies_and_exits(colours):
    swatch("red", "red.png")
    run(FORK, colours)


def reusing(kind):
    array, image, buffer = np.empty((5, 5, 3), np.uint8), Image.new("RGB", (5, 5)), io.BytesIO()
    for colour in COLOURS * 20:
        image.paste(colour, (0, 0, 5, 5))
        array[:] = image
        buffer.seek(0), image.save(buffer, "BMP"), buffer.seek(0), image.save("frame.bmp")
        yield {"array": array, "tensor": torch.from_numpy(array), "image": image, "file": buffer, "path": "frame.bmp"}[
            kind
        ]


@pytest.mark.parametrize("kind", ["array", "tensor", "image", "file", "path"])
def test_an_iterator_may_reuse_what_it_yields(colours, kind):
    assert tuple(each.label for each in fmx.Classifier(colours).predict(reusing(kind))) == COLOURS * 20


def test_channels_may_come_first(colours):
    blue = np.zeros((3, 6, 7), np.uint8)
    blue[2] = 255
    for pictures in (blue, torch.from_numpy(blue), [blue], blue[None]):
        assert [each.label for each in fmx.Classifier(colours).predict(pictures)] == ["blue"]
    with pytest.raises(fmx.FmxError, match="one colour picture or 3 grey ones"):
        fmx.Classifier().predict(blue)


def test_one_path_is_not_its_letters():
    swatch("red", "photos/a.png")
    assert list(fmx.find_images("photos")) == list(fmx.find_images(Path("photos"))) == ["photos/a.png"]


def test_a_mistyped_recipe_is_an_error(colours):
    with pytest.raises(fmx.FmxError, match="no 'means'"):
        fmx.Classifier(colours, preprocessing={"means": 0.5})
    for mistake in ({"resize": "short_side"}, {"order": "BGR"}, {"mean": 0.5}, {"background": 300}):
        with pytest.raises(fmx.FmxError, match=next(iter(mistake))):
            fmx.Preprocessing(channels=1, size=(8, 8), **mistake)


def test_found_files_are_read_ahead_only_if_their_source_could_reuse_them():
    Path("a.png").write_bytes(b"content")
    contents = [next(take_pictures(fmx.find_images(paths), 3)).content for paths in (["a.png"], iter(["a.png"]))]
    assert contents == ["a.png", b"content"]
