import json
import subprocess

import psutil
import pytest

from tests.helpers import COLOURS, FMX, swatch


def test_ray_equals_the_local_path_even_when_a_worker_is_killed(cli, colours, tmp_path):
    pictures = [swatch(colour) for colour in COLOURS] + [b"junk"]
    (tmp_path / "data").mkdir()
    for number in range(8000):
        (tmp_path / f"data/{number}.png").write_bytes(pictures[number % 4])
    command = [*FMX, "infer", "data", "-m", colours, "--json", "--ray", "local"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline()]
        family = psutil.Process(process.pid).children(recursive=True)
        next(each for each in family if "_Worker" in " ".join(each.cmdline())).kill()
        addresses = {
            end.ip
            for each in family
            if each.is_running()
            for link in each.net_connections()
            for end in (link.laddr, link.raddr)
            if end
        }
        commands = [" ".join(each.cmdline()) for each in family if each.is_running()]
        lines += process.stdout
    assert process.returncode == 1
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in each for each in commands)
    for actual, expected in zip(
        map(json.loads, lines), cli("infer", "data", "-m", colours, "--json").records, strict=True
    ):
        assert [actual.get(key) for key in ("path", "label", "error")] == [
            expected.get(key) for key in ("path", "label", "error")
        ]
        assert actual.get("confidence") == pytest.approx(expected.get("confidence"))
