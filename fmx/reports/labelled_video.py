"""A video with each frame's answer drawn on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fmx.core.errors import FmxError
from fmx.core.files import atomic_path
from fmx.core.progress import printable
from fmx.reports.text import headline
from fmx.runtime.classifier import Outcome

_FORMATS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_TICK = Fraction(1, 90_000)


@contextmanager
def labelled_video(path: Path) -> Iterator[Callable[[Outcome], None]]:
    """Yield a function that adds a frame. Each keeps its own time, so skipped frames do not speed the video up."""
    if path.suffix.lower() not in _FORMATS:
        raise FmxError(f"cannot write {path}: name a file that ends in {', '.join(_FORMATS)}")
    with atomic_path(path) as partial, av.open(f"file:{partial}", "w", _FORMATS[path.suffix.lower()]) as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast"})
        stream.cctx.time_base = _TICK
        last = -1

        def add(outcome: Outcome) -> None:
            nonlocal last
            frame = av.VideoFrame.from_image(_captioned(outcome))
            if last < 0:  # H.264 needs even sides
                stream.cctx.width, stream.cctx.height = (side + side % 2 for side in (frame.width, frame.height))
            frame.pts = last = max(last + 1, round((outcome.seconds or 0) / _TICK))
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode())


def _captioned(outcome: Outcome) -> Image.Image:
    image = Image.fromarray(np.asarray(outcome.picture))
    text, size = printable(headline(outcome.prediction) if outcome.prediction else ""), max(10, image.height // 16)
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).text((size // 2, size // 2), text, "white", font, stroke_width=size // 8, stroke_fill="black")
    return image
