"""Starting the real server on loopback, and calling it."""

import http.client
import json
import subprocess
from contextlib import contextmanager

from tests.helpers import FMX


@contextmanager
def running(model, *arguments, program=FMX):
    with subprocess.Popen(
        [*program, "serve", "-m", model, "--port", "0", *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            line = line_with("serving on", process)
            assert "http://127.0.0.1:" in line
            yield process, int(line.rpartition(":")[2])
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def line_with(words, process):
    return next(line for line in process.stderr if words in line)


def call(port, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(
        "GET" if body is None else "POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()}
    )
    response = connection.getresponse()
    content = response.read()
    connection.close()
    return response.status, json.loads(content) if "json" in response.headers["content-type"] else content.decode()
