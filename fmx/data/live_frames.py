"""Keeping only the newest frame of a live source, so that delay never builds up."""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")


def newest(source: Generator[Item, None, None]) -> Iterator[Item]:
    """Read `source` on a thread, and yield whichever item is the latest when one is wanted."""
    changed, stop = threading.Condition(), threading.Event()
    latest: list[Item] = []
    ending: list[Exception | None] = []

    def read() -> None:
        error = None
        try:
            with closing(source):
                for item in source:
                    if stop.is_set():
                        return
                    with changed:
                        latest[:] = [item]
                        changed.notify()
        except Exception as raised:
            error = raised
        with changed:
            ending.append(error)
            changed.notify()

    reader = threading.Thread(target=read, name="fmx-video", daemon=True)
    reader.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: latest or ending)
                if not latest:
                    break
                item = latest.pop()
            yield item
        if ending[0]:
            raise ending[0]
    finally:
        stop.set()
        reader.join(1)  # so that a camera is free again, unless it has stalled
