"""A video's frames through a Classifier."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.data.live_frames import newest
from fmx.data.picture_streams import Taken
from fmx.data.video import Frame, Video
from fmx.data.video_names import Source
from fmx.runtime.classifier import Classifier, Outcome


def infer_video(
    source: Source, model: Classifier | StrPath | None = None, top_k: int = 5, every: int = 1
) -> Generator[Outcome, None, None]:
    """Yield an outcome for one frame in `every` of a file, or for the newest frames of a stream or a camera's number.

    `numpy.asarray(outcome.picture)` gives the whole frame. A lost source raises, after the answers so far.
    """
    if every < 1:
        raise FmxError(f"every must be at least 1, not {every}")
    classifier = model if isinstance(model, Classifier) else Classifier(model)
    video = Video(source)
    failure, answered, seen, started = list[FmxError](), 0, 0, time.monotonic()

    def taken(frames: Iterator[Frame]) -> Generator[Taken, None, None]:
        try:
            for frame in frames:
                yield Taken(frame, frame, 3 * frame.decoded.width * frame.decoded.height, video.is_live)
        except FmxError as error:  # raised here, it would cost the frames that were read ahead their answers
            failure.append(error)

    wanted = (frame for frame in video.frames() if frame.number % every == 0)
    try:
        with closing(taken(newest(wanted) if video.is_live else wanted)) as pictures:
            for outcome in classifier.outcomes(pictures, top_k):
                frame = outcome.picture
                assert isinstance(frame, Frame)
                answered, seen = answered + 1, frame.number + 1
                yield outcome._replace(frame=frame.number, seconds=frame.seconds)
    finally:
        rate = answered / (time.monotonic() - started)
        log.info(f"{video.name}: {answered} frames answered, at {rate:.1f} a second; {seen - answered} skipped")
    if failure:
        raise failure[0]
