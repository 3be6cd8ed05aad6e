"""Frames from a video file, a stream or a camera, through PyAV."""

import os
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from fmx.core.errors import FmxError, first_line
from fmx.core.files import existing_file
from fmx.data.images import MAX_PIXELS
from fmx.data.video_names import Source, is_url, source_name

_PATIENCE_SECONDS = 10
_CAMERA_FORMATS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}
_SHORTFALL_SECONDS = 1.0  # a file that ends earlier than it said by more than this was cut short

_converters = threading.local()  # setting one up takes longer than a frame does


@dataclass(frozen=True)
class Frame:
    """It becomes RGB only when NumPy asks, so that a skipped frame costs little, and any thread can do the work."""

    number: int
    seconds: float
    decoded: av.VideoFrame

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        converter = vars(_converters).setdefault("converter", VideoReformatter())
        pixels = converter.reformat(self.decoded, format="rgb24", threads=1).to_ndarray()
        return np.rot90(pixels, round(self.decoded.rotation / 90))  # as a phone records it


class Video:
    """A source of unknown length is live."""

    def __init__(self, source: Source) -> None:
        self.name, self._is_file = source_name(source), not isinstance(source, int) and not is_url(source)
        with self._errors("cannot open"):
            self._container = _opened(source)
        if not self._container.streams.video:
            self._container.close()
            raise FmxError(f"{self.name} has no video")
        self._stream = self._container.streams.video[0]
        self.is_live = isinstance(source, int) or not (self._is_file or self._container.duration)
        self.rate = float(self._stream.guessed_rate or 25)
        # Decoding several frames at once delays each of them.
        self._stream.cctx.thread_type = "SLICE" if self.is_live else "AUTO"
        self._stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}

    def frames(self) -> Generator[Frame, None, None]:
        """Yield every frame, and close the source. A live one never ends well."""
        first, count, end = None, 0, 0.0
        with self._container, self._errors("lost" if self.is_live else "cannot read"):
            promised, is_counted = self._promised_seconds(), self._stream.frames
            packets = 0
            for packet in self._container.demux(self._stream):
                packets += packet.size > 0
                for decoded in self._decoded(packet):
                    moment = count / self.rate if decoded.time is None else decoded.time
                    first = moment if first is None else first
                    yield Frame(count, round(moment - first, 6), decoded)
                    count, end = count + 1, moment + float((decoded.duration or 0) * (decoded.time_base or 0))
        if self.is_live:
            raise FmxError(f"lost {self.name}: it ended after {count} frames")
        if not count or (end < promised - _SHORTFALL_SECONDS and (not is_counted or packets < is_counted)):
            raise FmxError(f"{self.name} is cut short or damaged: it ends after {count} frames")

    def _decoded(self, packet: av.Packet) -> list[Any]:
        """A stream that is joined midway, or that drops a packet, recovers at its next key frame."""
        try:
            return packet.decode()
        except av.InvalidDataError:
            if self.is_live:
                return []
            raise

    def _promised_seconds(self) -> float:
        """Matroska states only the length of its longest track, which may be the sound."""
        if self._stream.duration and self._stream.time_base:
            return float(self._stream.duration * self._stream.time_base)
        return (self._container.duration or 0) / av.time_base if len(self._container.streams) == 1 else 0.0

    @contextmanager
    def _errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except av.ExitError as error:
            raise FmxError(f"{what} {self.name}: nothing came for {_PATIENCE_SECONDS} seconds") from error
        except av.FFmpegError as error:  # its text has the URL, with any password
            raise FmxError(f"{what} {self.name}: {error.strerror}") from None
        except OSError as error:
            raise FmxError(f"{what} {self.name}: {first_line(error)}") from error


def _opened(source: Source) -> Any:
    if isinstance(source, int):
        return av.open(_camera(source), format=_CAMERA_FORMATS.get(sys.platform), options={"framerate": "30"})
    if is_url(source):
        # By default FFmpeg studies a stream for five seconds, and those frames would be stale.
        options = {"analyzeduration": "500000", "fpsprobesize": "0", "rtsp_flags": "prefer_tcp"}
        return av.open(str(source), options=options, timeout=_PATIENCE_SECONDS)
    path = os.path.abspath(existing_file(source, "video"))
    return av.open(f"file:{path}", options={"protocol_whitelist": "file"})  # a playlist could name any address


def _camera(number: int) -> str:
    if sys.platform != "win32":
        return str(number) if sys.platform == "darwin" else f"/dev/video{number}"
    cameras = [each for each in av.enumerate_input_devices("dshow") if "video" in each.media_types]
    if number >= len(cameras):
        raise FmxError(f"cannot open camera {number}: there are {len(cameras)}")
    return f"video={cameras[number].name}"
