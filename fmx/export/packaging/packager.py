"""`fmx package`: build the graph, check it, and only then write its folder."""

import io
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from PIL import Image

from fmx.core.card import Task
from fmx.core.errors import FmxError
from fmx.core.files import ARTIFACTS, StrPath, atomic_path, claim
from fmx.core.progress import log
from fmx.data.labels import Labels
from fmx.data.recipes import Recipe
from fmx.export.packaging.agreement import Example, check_agreement
from fmx.export.packaging.whole_pipeline import whole_pipeline
from fmx.graph.graphs import serialize
from fmx.reports.rendering import render
from fmx.runtime.classifier import Classifier
from fmx.runtime.describing import described
from fmx.runtime.model_file import ModelFile

WEB_RUNTIME = "1.31.1"  # of onnxruntime-web

_TEMPLATES = ("README.md", "index.html", "package.json", "classify.py", "classify.cpp")
_FILES = (*_TEMPLATES, "model.onnx", "labels.txt", "card.json", "reference.png", "reference.ppm", "reference.json")


@dataclass(frozen=True)
class Package:
    path: Path
    images: int  # that it was checked on
    agreement: float  # with `fmx infer`


def package(
    model: StrPath | None = None,
    output: StrPath | None = None,
    *,
    data: StrPath | None = None,
    labels: Labels | None = None,
    preprocessing: Recipe | None = None,
    task: Task | None = None,
) -> Package:
    """Write a folder whose model takes decoded pixels of any size, and gives probabilities."""
    file, folder = described(ModelFile.read(model), labels, preprocessing, task), Path(output or ARTIFACTS / "package")
    card = file.card
    assert card is not None and card.preprocessing is not None
    _check_folder(folder)
    if card.preprocessing.garment:
        log.warning("a graph cannot frame a garment, so the app must: one item, light on black, filling a square")
    with claim(*(folder / name for name in _FILES), inputs=[file.path]):
        unframed = file.with_card(replace(card, preprocessing=replace(card.preprocessing, garment=False)))
        content = serialize(whole_pipeline(unframed))
        agreement = check_agreement(content, Classifier(unframed, "cpu"), data)
        values = {"name": file.path.stem, "card": card, "has_unknown": bool(file.unknown), "runtime": WEB_RUNTIME}
        texts = {
            name: render(f"package/{name}{'' if name.endswith('.html') else '.txt'}", **values) for name in _TEMPLATES
        }
        texts["labels.txt"] = "".join(f"{' '.join(label.splitlines())}\n" for label in card.labels)
        texts["card.json"] = msgspec.json.format(card.to_json())
        files = {name: text.encode(errors="replace") for name, text in texts.items()}
        files |= {"model.onnx": content, **_reference(agreement.reference, card.labels)}
        with ExitStack() as stack:  # none is replaced until all are written
            for name, each in files.items():
                stack.enter_context(atomic_path(folder / name)).write_bytes(each)
    return Package(folder, agreement.images, agreement.share)


def _check_folder(folder: Path) -> None:
    """An app's own README.md or index.html must never be replaced."""
    taken = [name for name in _FILES if (folder / name).exists()]
    if taken and not {"card.json", "reference.json"} <= set(taken):
        raise FmxError(f"{folder} has its own {taken[0]}, and is not an earlier package; choose another folder")


def _reference(example: Example, labels: tuple[str, ...]) -> dict[str, bytes]:
    sure, files = example.outputs[0][0], {}
    for suffix in ("png", "ppm"):
        Image.fromarray(example.pixels).save(buffer := io.BytesIO(), suffix)
        files[f"reference.{suffix}"] = buffer.getvalue()
    expected = {"index": int(np.argmax(sure)), "label": labels[np.argmax(sure)], "probabilities": sure.tolist()}
    if len(example.outputs) > 1:
        expected["unknown"] = bool(example.outputs[1][0])
    return files | {"reference.json": msgspec.json.format(msgspec.json.encode(expected))}
