"""A 1080p clip: fmx beside the usual loop of OpenCV, torchvision's transforms and ONNX Runtime."""

from functools import partial

import av
import cv2
import numpy as np
import onnxruntime as ort
from torchvision import transforms

import fmx
from benchmarks import subjects
from benchmarks.flowers import fast_resnet, full_hd
from benchmarks.folders import photo_steps
from benchmarks.processes import seconds_and_megabytes
from fmx.core.machine import usable_cpus
from fmx.runtime.timing import take_turns

SCENES, FRAMES_EACH = 12, 15
FRAMES = SCENES * FRAMES_EACH


def clip(settings):
    """Each photo pans for half a second, in H.264 at a camera's 8 Mbit/s."""
    path = settings.work / "clip.mp4"
    if not path.exists():
        with av.open(path, "w") as container:
            stream = container.add_stream(
                "libx264", 30, {"preset": "veryfast"}, width=1920, height=1080, bit_rate=8_000_000
            )
            for photo in full_hd(settings, SCENES):
                for shift in range(FRAMES_EACH):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(photo, 6 * shift, axis=1))))
            container.mux(stream.encode())
    return path


def usual_loop(path, session, recipe):
    transform, capture = transforms.Compose([transforms.ToPILImage(), *photo_steps(recipe)]), cv2.VideoCapture(path)
    while (frame := capture.read()[1]) is not None:
        session.run(None, {"input": transform(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))[None].numpy()})


def run(settings):
    model, path = fast_resnet(settings), clip(settings)
    classifier, ways = fmx.Classifier(model), {}
    for threads in {1, usable_cpus()}:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        ways[threads] = partial(usual_loop, path, ort.InferenceSession(model, options), classifier.preprocessing)
    timings = take_turns({"fmx": lambda: sum(1 for _ in fmx.infer_video(path, classifier)), **ways}, 0.01)
    ours, theirs = timings["fmx"].p50_ms, min(timings[each].p50_ms for each in ways)
    short, long = (seconds_and_megabytes([*subjects.FMX, "infer", *[path] * n, "-m", model])[1] for n in (1, 6))
    return [
        {
            "fmx, frames/s": f"{1000 * FRAMES / ours:.0f}",
            "The usual loop": f"{1000 * FRAMES / theirs:.0f}",
            "Speed": f"{theirs / ours:.2f}x",
            f"Peak MB, {FRAMES} frames": short,
            f"Peak MB, {6 * FRAMES:,} frames": long,
        }
    ]
