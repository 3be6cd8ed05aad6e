"""Video files, and streams of the test's own on loopback."""

import itertools
import socket
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import fmx
from fmx.data.live_frames import newest
from tests.helpers import COLOURS, encoded, rows_of, swatch


def save_clip(path, frames=30, rotation=0, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 10, width=96, height=64, options={"g": "5"})
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            pixels = np.random.default_rng(number).integers(100, size=(64, 96, 3), dtype=np.uint8)
            pixels[..., number % 3] += 150
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


@contextmanager
def camera(count):
    """Yield the URL of a Motion JPEG stream, which breaks off after `count` frames."""

    def send():
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(4096)
            client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=edge\r\n\r\n")
            for number in range(count):
                jpeg = encoded(Image.new("RGB", (64, 48), COLOURS[number % 3]), "JPEG")
                head = b"--edge\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                client.sendall(head + jpeg + b"\r\n")
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send, daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{listener.getsockname()[1]}/view?token=secret"


def test_every_frame_gets_the_answer_that_it_would_as_a_picture(cli, colours):
    records = cli("infer", save_clip("a b.mp4"), "-m", colours, "--json").records
    pictures = [frame.to_image() for frame in av.open("a b.mp4").decode()]
    assert [(each["frame"], each["seconds"]) for each in records] == [(n, n / 10) for n in range(30)]
    assert [each["label"] for each in records] == list(COLOURS) * 10
    expected = [each.confidence for each in fmx.Classifier(colours).predict(pictures)]
    assert [each["confidence"] for each in records] == pytest.approx(expected, abs=1e-6)


def test_thinning_and_the_labelled_video(cli, colours):
    result = cli("infer", save_clip("a.mp4"), "-m", colours, "--every", 4, "--csv", "a.csv", "--save-video", "b.mp4")
    assert [row["frame"] for row in rows_of("a.csv")] == list(map(str, range(0, 30, 4)))
    frames = list(av.open("b.mp4").decode())
    assert result.status == 0 and [round(each.time, 2) for each in frames] == [n / 10 for n in range(0, 30, 4)]
    darkest_channel = frames[0].to_ndarray(format="rgb24").min(axis=2)
    assert darkest_channel[:24].max() > 180 > darkest_channel[32:].max()  # white letters
    cli("infer", "a.mp4", "--save-video", "a.mp4").assert_fails("also an input")


def test_a_phones_video_is_turned_upright(colours):
    first = next(fmx.infer_video(save_clip("a.mp4", rotation=90), colours))
    assert np.asarray(first.picture).shape == (96, 64, 3)


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_file_that_is_cut_short_is_an_error_and_keeps_its_rows(cli, colours, name, options):
    content = Path(save_clip(name, 60, **options)).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    cli("infer", name, "-m", colours, "--csv", "a.csv").assert_fails(name)
    assert 10 < len(Path("a.csv").read_text().splitlines()) < 50


def test_sources_that_do_not_open(cli, colours):
    Path("a.csv").write_text("earlier")
    Path("text.mp4").write_text("no video")
    for source, words in (("missing.mp4", "does not exist"), ("text.mp4", "cannot open"), ("--camera=99", "camera 99")):
        cli("infer", source, "-m", colours, "--csv", "a.csv").assert_fails(words)
    assert Path("a.csv").read_text() == "earlier"


def test_a_lost_stream_is_an_error_that_keeps_the_rows_and_the_password(cli, colours):
    with camera(60) as url:
        result = cli("infer", url, "-m", colours, "--csv", "a.csv")
    result.assert_fails("lost http://127.0.0.1")
    rows = rows_of("a.csv")
    assert rows and all(row["label"] == COLOURS[int(row["frame"]) % 3] for row in rows)
    assert "skipped" in result.err and "secret" not in result.out + result.err + Path("a.csv").read_text()


def test_a_slow_reader_of_a_stream_gets_the_newest_frame(colours):
    numbers = []
    with camera(100) as url, pytest.raises(fmx.FmxError, match="lost"):
        for outcome in fmx.infer_video(url, colours):
            numbers.append(outcome.frame)
            time.sleep(0.3)
    assert numbers[-1] >= 98 and len(numbers) < 50


def test_only_the_newest_item_waits():
    taken, produced = threading.Event(), threading.Event()

    def source():
        yield 0
        taken.wait(30)
        yield from range(1, 100)
        produced.set()

    items = newest(source())
    assert next(items) == 0
    taken.set(), produced.wait(30)
    assert list(items) == [99]


def test_a_live_iterator_gets_each_answer_before_its_next_frame(colours):
    pulled = itertools.count()
    frames = (np.full((8, 8, 3), (200, 0, 0), np.uint8) for _ in pulled)
    assert len(list(itertools.islice(fmx.Classifier(colours).stream(frames), 200))) == next(pulled) == 200

    def slow_files():
        for _ in pulled:
            time.sleep(0.01)
            yield swatch("red")

    assert len(list(itertools.islice(fmx.Classifier(colours).stream(slow_files()), 10))) == 10 == next(pulled) - 201


def test_opencvs_channel_order(colours):
    classifier, blue = fmx.Classifier(colours), np.full((9, 9, 3), (200, 20, 0), np.uint8)
    with_alpha = np.dstack([blue, np.full((9, 9), 255, np.uint8)])
    for frames in (blue, [blue], iter([blue]), blue[None], with_alpha, swatch((0, 20, 200))):
        assert classifier.predict(frames, order="bgr") == classifier.predict(blue[..., ::-1])
    with pytest.raises(fmx.FmxError, match="order"):
        classifier.predict(blue, order="BGR2")
