import contextlib
import json
import subprocess

import psutil
import pytest

import fmx
from fmx.runtime.cluster import patched
from tests.helpers import COLOURS, FMX, swatch


def survey_family(pid):
    """Return each descendant's command line, and every address that they use."""
    commands, addresses = {}, set()
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray's helpers come and go
            commands[child] = " ".join(child.cmdline())
            addresses |= {end.ip for link in child.net_connections() for end in (link.laddr, link.raddr) if end}
    return commands, addresses


def test_ray_equals_the_local_path_even_when_a_worker_is_killed(cli, colours, tmp_path):
    pictures = [swatch(colour) for colour in COLOURS] + [b"junk"]
    (tmp_path / "data").mkdir()
    for number in range(8000):
        (tmp_path / f"data/{number}.png").write_bytes(pictures[number % 4])
    command = [*FMX, "infer", "data", "-m", colours, "--json", "--ray", "local"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline()]
        commands, addresses = survey_family(process.pid)
        next(each for each, line in commands.items() if "_Worker" in line).kill()
        lines += process.stdout
    assert process.returncode == 1
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in each for each in commands.values())
    for actual, expected in zip(
        map(json.loads, lines), cli("infer", "data", "-m", colours, "--json").records, strict=True
    ):
        assert [actual.get(key) for key in ("path", "label", "error")] == [
            expected.get(key) for key in ("path", "label", "error")
        ]
        assert actual.get("confidence") == pytest.approx(expected.get("confidence"))


def test_a_ray_without_the_patched_name_is_refused():
    with pytest.raises(fmx.FmxError, match=r"no json\.gone.*pip install"):
        patched("json.gone", None)
