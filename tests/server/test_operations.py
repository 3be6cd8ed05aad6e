"""Several models, reloading, dying workers, and limits that hold across processes."""

import hashlib
import http.client
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import fmx
from tests.helpers import COLOURS, FMX, save_colour_model, swatch
from tests.server.serving import call, line_with, running

RED = swatch("red")


def workers(process):
    return [each for each in psutil.Process(process.pid).children() if "spawn_main" in " ".join(each.cmdline())]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def port(colours, tmp_path_factory):
    other = save_colour_model(tmp_path_factory.mktemp("other") / "é x.onnx", labels=("r", "g", "b"))
    flags = "--workers", "2", "--cors", "http://App.test/", "--max-body", "100000"
    with running(colours, "-m", other, *flags) as (_, port):
        yield port


def test_each_model_answers_under_its_name(port, colours, cli):
    paths = "/predict", "/predict?model=colours", "/predict?model=%C3%A9+x"
    assert [call(port, path, RED)[1]["label"] for path in paths] == ["red", "red", "r"]
    assert call(port, "/predict?model=none", RED)[0] == 404 and call(port, "/v2")[1]["models"] == ["colours", "é x"]
    about = call(port, "/v2/models/colours")[1]
    assert about["sha256"] == hashlib.sha256(colours.read_bytes()).hexdigest()
    assert about["labels"] == about["card"]["labels"] == list(COLOURS)
    assert call(port, "/v2/models/%C3%A9%20x")[1]["labels"] == ["r", "g", "b"]
    cli("serve", "-m", colours, "-m", save_colour_model("colours.onnx"), "--port", 0).assert_fails("rename one")


def exchange(port, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    return connection.getresponse()


def test_only_the_named_origin_is_let_in(port, cli):
    for method, path, status in (("OPTIONS", "/predict", 204), ("GET", "/v2", 200), ("POST", "/predict", 400)):
        ours, theirs = (exchange(port, method, path, origin=f"http://{host}.test") for host in ("app", "other"))
        assert (ours.status, ours.headers["access-control-allow-origin"]) == (status, "http://app.test")
        assert "access-control-allow-origin" not in theirs.headers
    cli("serve", "--cors", "app.test").assert_fails("http://")


def test_a_raw_request(port, colours):
    batch, raw = np.random.default_rng(0).random((2, 3, 8, 8), np.float32), {"inference_header_content_length": "0"}
    response = exchange(port, "POST", "/v2/models/colours/infer", batch.tobytes(), **raw)
    scores = np.frombuffer(response.read()[int(response.headers["inference-header-content-length"]) :], "<f4")
    np.testing.assert_allclose(scores, fmx.Classifier(colours).logits(batch).ravel(), rtol=1e-6)
    assert call(port, "/v2/models/colours/infer", bytes(100), **raw)[0] == 400


def test_metrics_and_the_memory_limit_count_every_worker(port):
    def answered():
        found = re.search(r'endpoint="predict",status="200"} (\d+)', call(port, "/metrics")[1])
        return int(found[1]) if found else 0

    def statuses_beside_fresh_uploads():
        """A request that overtakes the last upload gets that one refused instead, so each try starts over."""
        with ExitStack() as stack:
            for _ in range(8):
                client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                client.sendall(b"POST /predict HTTP/1.1\r\nHost: fmx\r\nContent-Length: 100000\r\n\r\n" + bytes(99_999))
            time.sleep(0.2)
            return {call(port, "/predict", RED)[0] for _ in range(12)}

    before = answered()
    assert {call(port, "/predict", RED)[0] for _ in range(40)} == {200} and answered() == before + 40
    eventually(lambda: statuses_beside_fresh_uploads() == {503})
    eventually(lambda: call(port, "/predict", RED)[0] == 200)


def test_reloading_under_load_fails_no_request_and_survives_broken_files():
    done, labels = threading.Event(), []

    def keep_asking(port):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        while not done.is_set():
            connection.request("POST", "/predict", RED)
            labels.append(json.load(connection.getresponse())["label"])

    def live(port):
        return {call(port, "/predict", RED)[1]["label"] for _ in range(20)}

    with running(save_colour_model("m.onnx"), "--workers", "2") as (process, port):
        with ThreadPoolExecutor(6) as callers:
            asking = [callers.submit(keep_asking, port) for _ in range(6)]
            try:
                eventually(lambda: labels)
                save_colour_model("m.onnx", labels=("new", "g", "b"))
                process.send_signal(signal.SIGHUP)
                line_with("reloaded", process)
                eventually(lambda: live(port) == {"new"} and "new" in labels)
                for spoil in (lambda: save_colour_model("m.onnx", gain=np.nan), lambda: Path("m.onnx").write_text("x")):
                    spoil()
                    process.send_signal(signal.SIGHUP)
                    assert "m.onnx" in line_with("not reloading", process) and live(port) == {"new"}
            finally:
                done.set()
        assert [each.result() for each in asking] == [None] * 6 and set(labels) == {"red", "new"}

        first, second = workers(process)
        first.kill()
        line_with("was replaced", process)
        assert second.is_running() and len(workers(process)) == 2
        eventually(lambda: all(each.net_connections("tcp") for each in workers(process)))
        assert live(port) == {"new"}  # although the file is still broken
        orphans = workers(process)
    assert psutil.wait_procs(orphans, 30)[1] == [] or all(each.status() == "zombie" for each in orphans)


def test_a_script_with_no_main_guard_serves_and_stops(colours):
    Path("script.py").write_text(
        "import fmx, logging\nlogging.getLogger('fmx').setLevel('INFO')\nprint('once')\n"
        f"fmx.serve(fmx.Classifier({str(colours)!r}, labels=['r', 'g', 'b']), port=0)\nprint('stopped')"
    )
    with subprocess.Popen(
        [sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as script:
        try:
            port = int(line_with("serving on", script).rpartition(":")[2])
            assert call(port, "/predict", RED)[1]["label"] == "r"
        finally:
            script.terminate()
        assert (script.stdout.read(), script.wait(30)) == ("once\nstopped\n", 0)
    with pytest.raises(fmx.FmxError, match="cannot use tensorrt"):
        fmx.serve(colours, port=0, device="tensorrt")


@pytest.mark.parametrize("delay", [0, 0.15, 0.4])
def test_a_server_that_is_still_starting_outlives_sighup_and_stops_cleanly(colours, delay):
    command = [sys.executable, "-c", f"import fmx; fmx.serve({str(colours)!r}, port=0); print('stopped')"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        while script.poll() is None and not psutil.Process(script.pid).children():
            time.sleep(0.01)
        for number in (signal.SIGHUP, signal.SIGTERM):
            time.sleep(0.05 + delay)
            script.send_signal(number)
        assert (script.stdout.read(), script.wait(30)) == ("stopped\n", 0)


@pytest.mark.parametrize(
    "stall",
    [
        "import fmx.server.served_model as served; served.ServedModel.__init__ = lambda *_: pause(30)",
        "import fmx.server.app as app; app.App.__rsgi_init__ = lambda *_: pause(0.5)",
    ],
    ids=["while it loads", "just before its loop runs"],
)
def test_a_worker_that_is_still_starting_stops_cleanly(colours, stall):
    Path("sitecustomize.py").write_text(
        f"import pathlib, time\ndef pause(seconds): pathlib.Path('paused').touch(); time.sleep(seconds)\n{stall}"
    )
    command = [*FMX, "serve", "-m", colours, "--port", "0", "--workers", "1"]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": "."}) as server:
        while server.poll() is None and not Path("paused").exists():
            time.sleep(0.01)
        server.terminate()
        assert server.wait(20) == 0


def test_stalled_uploads_count_against_the_limit_on_requests():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        with (
            running(save_colour_model("m.onnx"), "--workers", "2", "--patience", "60") as (_, port),
            ExitStack() as clients,
        ):

            def status_beside_more(uploads):
                for _ in range(uploads):
                    client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
                    client.sendall(b"POST /predict HTTP/1.1\r\nHost: fmx\r\nContent-Length: 9\r\n\r\nab")
                return call(port, "/predict", RED)[0]

            status_beside_more(2048)
            eventually(lambda: status_beside_more(1) == 503)  # a request can take the place of a late upload
            clients.close()
            eventually(lambda: call(port, "/predict", RED)[0] == 200)
