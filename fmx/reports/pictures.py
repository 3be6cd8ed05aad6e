"""What the model saw, as PNG."""

import base64
import io
from itertools import count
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


def save_input(folder: Path, source: str, pixels: np.ndarray) -> None:
    """Save under the source's name, with a number added where needed: no file is ever replaced."""
    content, stem = png(pixels), Path(source).stem[:60]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            path = folder / (f"{stem}.png" if number == 1 else f"{stem}-{number}.png")
            if not path.exists():
                with path.open("xb") as file:
                    file.write(content)
                return
    except OSError as error:
        raise FmxError(f"cannot write to {folder}: {first_line(error)}") from error
