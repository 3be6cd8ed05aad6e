"""The shipped recipes, as far as they run with no container engine and no systemd."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, swatch
from tests.server.serving import call, line_with, running

DOCKERFILE, UNIT = ((ROOT / "deploy" / name).read_text() for name in ("Dockerfile", "fmx.service"))


def on_loopback(command):
    """Return a recipe's own flags, after its model."""
    assert Path(command[0]).name == "fmx" and command[1:3] == ["serve", "-m"]
    return [each.replace("0.0.0.0", "127.0.0.1") for each in command[4:]]


def test_the_units_commands_serve_and_reload(colours, monkeypatch):
    start, reload = (re.search(f"Exec{name}=(.*)", UNIT)[1] for name in ("Start", "Reload"))
    monkeypatch.setenv("FMX_API_KEY", "key")
    with running(colours, *on_loopback(shlex.split(start))) as (process, port):
        subprocess.run(reload.replace("$MAINPID", str(process.pid)).removeprefix("/bin/"), shell=True, check=True)
        line_with("reloaded", process)
        assert call(port, "/predict", swatch("red"), x_api_key="key")[1]["label"] == "red"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit():
    Path("fmx.service").write_text(re.sub(r"/opt/fmx/bin/fmx|/bin/kill", sys.executable, UNIT))
    done = subprocess.run(["systemd-analyze", "verify", "./fmx.service"], capture_output=True, text=True)
    assert done.returncode == 0 and "fmx.service" not in done.stderr


def test_the_images_command_passes_its_health_check(colours):
    check, command = map(json.loads, re.findall(r"CMD (\[.*)", DOCKERFILE))
    with running(colours, *on_loopback(command)) as (_, port):
        subprocess.run([sys.executable, *(each.replace(":8000", f":{port}") for each in check[1:])], check=True)


@pytest.mark.install
def test_the_files_that_the_image_copies_are_enough_to_serve(colours, tmp_path):
    for *sources, target in map(str.split, re.findall(r"COPY (.* /src/.*)", DOCKERFILE)):
        Path("src").mkdir(exist_ok=True)
        subprocess.run(["cp", "-r", *(ROOT / each for each in sources), target.removeprefix("/")], check=True)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    install = (
        re.search("RUN (.*)", DOCKERFILE)[1].replace("/src", str(tmp_path / "src")).replace("--no-cache-dir", "-q")
    )
    subprocess.run(f"env/bin/{install}", shell=True, check=True)
    with running(colours, program=["env/bin/fmx"]) as (_, port):
        assert call(port, "/predict", swatch("red"))[1]["label"] == "red"
        assert call(port, "/")[0] == call(port, "/metrics")[0] == 200
