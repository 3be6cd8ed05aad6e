"""Every file that fmx writes goes through `atomic_path`; these break it in each way, through real commands."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import fmx
from tests.helpers import FMX, Result, colour_folders, swatch


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell's background job inherits an ignored SIGINT, and would pass that on."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def earlier():
    Path("out").mkdir()
    Path("out/file").write_text("earlier")
    yield "out/file"
    assert Path("out/file").read_text() == "earlier"


@pytest.fixture
def long_run(colours, earlier):
    """An infer that has begun to write, and is held up by its unread output."""
    swatch("red", "a.png")
    command = [*FMX, "infer", *["a.png"] * 5000, "-m", colours, "--csv", earlier]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        yield process


@pytest.mark.parametrize(
    ("number", "status", "last_word"),
    [
        (signal.SIGINT, 130, "interrupted"),
        (signal.SIGTERM, 143, "terminated"),
        (signal.SIGKILL, -9, "CPUExecutionProvider"),
    ],
)
def test_a_signal_midway(long_run, number, status, last_word):
    long_run.send_signal(number)
    assert long_run.communicate()[1].split()[-1] == last_word and long_run.returncode == status
    assert [each.name for each in Path("out").iterdir() if number != signal.SIGKILL or each.name[0] != "."] == ["file"]


def test_a_closed_pipe(long_run):
    long_run.stdout.close()
    assert long_run.wait() == 1 and "Error" not in long_run.stderr.read()


def test_a_real_write_failure(colours, earlier):
    command = [*FMX, "infer", colour_folders("data", count=9), "-m", colours, "--csv", earlier]
    done = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))
    )
    Result(done.returncode, done.stdout, done.stderr).assert_fails("cannot write out/file")


WRITERS = {
    "export": "--arch torch.nn:Flatten --size 2 --mean 0 --std 1 -o",
    "optimize": "-m MODEL --data data -o",
    "train": "--data data --arch resnet --size 8 --epochs 0.1 -o",
    "distill": "-m MODEL --data data --width 0.1 --size 8 --epochs 0.1 -o",
    "eval": "-m MODEL --data data --html",
    "profile": "MODEL --batch 1 --seconds 0.01 --html",
}


@pytest.fixture(params=WRITERS)
def writer(request, cli, colours, earlier):
    """Runs a command whose output is the earlier file, which must then be alone in its folder."""
    colour_folders("data", count=12)
    arguments = [colours if word == "MODEL" else word for word in WRITERS[request.param].split()]
    yield lambda: cli(request.param, *arguments, earlier)
    assert [each.name for each in Path("out").iterdir()] == ["file"]


@pytest.mark.parametrize(("broken", "number"), [("os.fsync", errno.ENOSPC), ("tempfile.TemporaryFile", errno.EROFS)])
def test_a_full_disk_or_a_read_only_folder(writer, monkeypatch, broken, number):
    def fail(*_, **options):
        if number == errno.ENOSPC or "dir" in options:
            raise OSError(number, "no room" if number == errno.ENOSPC else "read-only")
        return tempfile.NamedTemporaryFile()

    monkeypatch.setattr(broken, fail)
    writer().assert_fails("cannot write out/file")


def test_ctrl_c_while_writing(writer, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGINT))
    result = writer()
    assert (result.status, result.err.splitlines()[-1]) == (130, "interrupted")


def test_the_output_is_never_the_input(cli, earlier):
    Path("link").symlink_to(earlier)
    cli("export", earlier, "-o", "link").assert_fails("also an input")


def test_an_output_has_one_writer(cli, colours, long_run):
    cli("infer", "a.png", "-m", colours, "--csv", "out/file").assert_fails("already an output")
    long_run.kill()
    cli("optimize", "-m", colours, "--data", "data", "-o", "x", "--html", "./x").assert_fails("already an output")


@pytest.mark.parametrize("paths", [("phtos",), ("a.png", "phtos"), ("gone.png",)])
def test_a_mistyped_source_replaces_no_results(cli, colours, earlier, paths):
    swatch("red", "a.png")
    cli("infer", *paths, "-m", colours, "--csv", earlier).assert_fails("was not written")


def test_awkward_names_get_one_line(cli, colours):
    latin = Path(os.fsdecode(b"d\xe9"))
    colour_folders("data", (latin, "b", "c"))
    assert cli("infer", "data/b", "-m", shutil.copy(colours, "data" / latin / "m.onnx")).status == 0
    cli("train", "--data", "data").assert_fails("not UTF-8")
    Path("loop").symlink_to("loop")
    cli("infer", "data", "-m", colours, "--csv", "loop").assert_fails("back to itself")
    cli("infer", "data", "-m", colours, "-m", colours).assert_fails("takes one", status=2)


def test_a_newcomers_mistakes_name_their_cure(cli, colours):
    cli("optimize").assert_fails("fmx export")
    cli("infer", colours, swatch("red", "a.png")).assert_fails("-m", status=2)
    cli("serve", colours).assert_fails("after -m", status=2)
    cli("infer", "a.png", "-m", fmx.package(colours, "app").path / "model.onnx").assert_fails("part of a package")
    Path("artifacts").mkdir(exist_ok=True)
    Path("artifacts/resnet18.pth").touch()
    cli("export").assert_fails("artifacts/resnet18.pth", "--arch googlenet")
