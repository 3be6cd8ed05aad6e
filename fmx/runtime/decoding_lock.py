"""Keeping threads from fighting over the interpreter."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_BRIEF_SECONDS = 0.0006  # for one picture: between a 28x28 PNG and a small JPEG on an AMD EPYC


class DecodingLock:
    """Lets threads through one at a time while their work proves brief, and all at once otherwise.

    Pillow gives up the interpreter several times a picture. For a thumbnail, taking it back from another decoding
    thread costs more than the decoding does.
    """

    def __init__(self) -> None:
        self._lock, self._is_brief = threading.Lock(), False

    @contextmanager
    def decoding(self, items: int) -> Iterator[None]:
        with self._lock if self._is_brief else nullcontext():
            started = time.perf_counter()
            yield
            self._is_brief = time.perf_counter() - started < items * _BRIEF_SECONDS
