"""Telling videos from pictures by name, which needs no video library."""

import os
import re

from fmx.core.files import StrPath

Source = StrPath | int  # a file, a stream's URL, or a camera's number

_SUFFIXES = frozenset((
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv", ".3gp",
    ".ogv", ".mjpeg", ".mjpg", ".h264", ".264", ".h265", ".hevc", ".y4m",
))  # fmt: skip


def is_url(source: Source) -> bool:
    return isinstance(source, str) and re.match(r"(?i)[a-z][a-z0-9+]+://", source) is not None


def is_video(source: Source) -> bool:
    if isinstance(source, int) or is_url(source):
        return True
    return os.path.splitext(source)[1].lower() in _SUFFIXES and not os.path.isdir(source)


def source_name(source: Source) -> str:
    """Return what results and errors call it. A URL loses its password and its query, which may hold a key."""
    if isinstance(source, int):
        return f"camera {source}"
    return re.sub(r"(?<=://).*@|\?.*", "", str(source)) if is_url(source) else os.fspath(source)
