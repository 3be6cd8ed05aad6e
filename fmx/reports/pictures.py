"""What the model saw, as PNG."""

import base64
import io
import os
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from fmx.core.errors import FmxError, first_line


def png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def data_url(pixels: np.ndarray) -> str:
    return f"data:image/png;base64,{base64.b64encode(png(pixels)).decode()}"


class PictureFolder:
    """Saves each picture under its source's name, with a number added where needed: no file is ever replaced."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, Counter[str]()

    def save(self, source: str, pixels: np.ndarray) -> None:
        content, stem = png(pixels), Path(source).stem[:60]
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
