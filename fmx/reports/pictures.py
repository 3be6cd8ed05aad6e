"""What the model saw, and what it looked at, as PNG."""

import base64
import io
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from fmx.core.errors import FmxError, first_line
from fmx.runtime.classifier import Classifier, Outcome
from fmx.runtime.explanation import Explainer

_HEAT_MAP_SIDE = 224


def png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def data_url(pixels: np.ndarray) -> str:
    return f"data:image/png;base64,{base64.b64encode(png(pixels)).decode()}"


def heat_map(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Show the picture in dim grey, glowing red and then yellow where the heat is."""
    scale = max(1, _HEAT_MAP_SIDE // min(heat.shape))
    size = heat.shape[1] * scale, heat.shape[0] * scale
    grey = np.asarray(Image.fromarray(pixels).convert("L").resize(size, Image.Resampling.NEAREST))
    levels = Image.fromarray((255 * heat).astype(np.uint8)).resize(size)
    smooth = np.asarray(levels.filter(ImageFilter.GaussianBlur(min(size) / 30)), np.float32)[..., None]
    smooth = smooth / (smooth.max() or 1)
    glow = 255 * np.concatenate([2 * smooth, 2 * smooth - 1, 0 * smooth], axis=2).clip(0, 1)
    return (0.45 * grey[..., None] + 0.55 * glow).astype(np.uint8)


def saving_inputs(folder: Path) -> Callable[[str, Outcome], None]:
    return partial(_PictureFolder(folder).save, lambda pixels, _: pixels)


def saving_heat_maps(folder: Path, classifier: Classifier) -> Callable[[str, Outcome], None]:
    explainer = Explainer(classifier)
    return partial(_PictureFolder(folder).save, lambda pixels, answer: heat_map(pixels, explainer.heat(pixels, answer)))


class _PictureFolder:
    """Saves each picture under its source's name, with a number added where needed: no file is ever replaced."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, Counter[str]()

    def save(self, draw: Callable[[np.ndarray, int], np.ndarray], source: str, outcome: Outcome) -> None:
        if outcome.pixels is None or outcome.prediction is None:
            return
        content = png(draw(outcome.pixels, outcome.prediction.index))
        stem = Path(source).stem[:60] + ("" if outcome.frame is None else f"-{outcome.frame:06}")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            while os.path.lexists(path := self._next_path(stem)):
                pass
            with path.open("xb") as file:
                file.write(content)
        except OSError as error:
            raise FmxError(f"cannot write to {self._folder}: {first_line(error)}") from error

    def _next_path(self, stem: str) -> Path:
        self._numbers[stem] += 1
        return self._folder / (f"{stem}.png" if self._numbers[stem] == 1 else f"{stem}-{self._numbers[stem]}.png")
