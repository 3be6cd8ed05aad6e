"""Checking a packaged graph against `fmx infer`, fed as an app would feed it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from PIL import Image

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import progress_bar
from fmx.data.data_folders import open_dataset
from fmx.data.images import MAX_SIDE, Picture, read_image
from fmx.data.preprocess import prepare
from fmx.export.packaging.whole_pipeline import FITTED, INPUT
from fmx.graph import graphs
from fmx.graph.probe import Probe
from fmx.runtime.classifier import Classifier, Prediction

_LEAST_AGREEMENT = 0.995
_MOST_PICTURES, _MADE_PICTURES = 1000, 200
_LARGEST_GAP, _LARGEST_PIXEL_GAP = 0.02, 0.5  # on average: in the answer's probability, and in grey levels


class Example(NamedTuple):
    pixels: np.ndarray
    outputs: list[np.ndarray]


class Agreement(NamedTuple):
    images: int
    share: float
    reference: Example


def check_agreement(content: bytes, classifier: Classifier, data: StrPath | None) -> Agreement:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, classifier.session.threads
    session = ort.InferenceSession(content, options, ["CPUExecutionProvider"])
    pictures = list(_made(classifier) if data is None else _real(data, classifier))
    answers = _on_the_graphs_pixels(content, classifier, pictures) if data is None else classifier.predict(pictures, 1)
    recipe, same, gaps = classifier.preprocessing, [], []

    def example(picture: Picture) -> Example:
        pixels = np.asarray(read_image(picture, "RGB", lambda _: recipe.background, MAX_SIDE))
        return Example(pixels, session.run(None, {INPUT: pixels[None]}))

    with progress_bar("Checking", len(pictures)) as advance:
        for picture, expected in zip(pictures, answers, strict=True):
            outputs = example(picture).outputs
            same.append(_is_same(outputs, expected, classifier))
            gaps.append(abs(outputs[0][0, expected.index] - expected.confidence))
            advance(1)
    share = float(np.mean(same))
    if not (share >= _LEAST_AGREEMENT and np.mean(gaps) <= _LARGEST_GAP):
        raise FmxError(
            f"the packaged graph agrees with fmx infer on {share:.1%} of {len(same)} pictures, and its confidence is "
            f"{np.mean(gaps):.1%} off on average, so nothing was written. In INT8, one grey level can turn a close "
            "call; check on more pictures, or package the FP32 file"
        )
    return Agreement(len(same), share, example(next(_made(classifier))))  # a package must not hold a user's photo


def _on_the_graphs_pixels(content: bytes, classifier: Classifier, pictures: list[Picture]) -> Iterator[Prediction]:
    """Every made picture is a close call, which a rounding tie can turn. So the two halves are checked apart."""
    model = graphs.deserialize(content)
    resizing = Probe(model, [ir.convenience.create_value_mapping(model.graph)[FITTED]])
    for picture in pictures:
        ours = prepare(picture, classifier.preprocessing)
        theirs = resizing(np.asarray(picture)[None])[FITTED][0].transpose(1, 2, 0).reshape(ours.pixels.shape)
        if not (gap := np.abs(theirs - ours.pixels.astype(int)).mean()) <= _LARGEST_PIXEL_GAP:
            raise FmxError(f"the packaged graph's pixels are {gap:.2g} levels off fmx's, so nothing was written")
        yield classifier.judge([ours._replace(pixels=theirs)], classifier.session.run_all, 1)[0]


def _is_same(outputs: list[np.ndarray], expected: Prediction, classifier: Classifier) -> bool:
    sure = outputs[0][0]
    if expected.tags is not None:
        return [classifier.labels[index] for index in np.flatnonzero(sure > 0.5)] == expected.tags
    return bool(sure[expected.index] >= sure.max() - 1e-6)


def _real(data: StrPath, classifier: Classifier) -> Iterator[Picture]:
    pictures = open_dataset(data, "test", classifier.scoring.is_multi_label)
    pictures = pictures.shuffled().select(slice(_MOST_PICTURES)).readable()
    if not pictures:
        raise FmxError(f"no picture of {data} can be read")
    return map(pictures.picture, range(len(pictures)))


def _made(classifier: Classifier) -> Iterator[Picture]:
    """Blotches of colour with some grain, both larger and smaller than the model's input, and of many shapes."""
    rng, side = np.random.default_rng(0), min(max(classifier.preprocessing.size), 256)
    for _ in range(_MADE_PICTURES):
        height, width = (int(each * side) + 2 for each in rng.uniform(0.6, 2.2, 2))
        blotches = Image.fromarray(rng.integers(256, size=(*rng.integers(2, 12, 2), 3), dtype=np.uint8))
        grain = rng.integers(-12, 13, (height, width, 3))
        yield (np.asarray(blotches.resize((width, height))) + grain).clip(0, 255).astype(np.uint8)
