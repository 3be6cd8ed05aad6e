"""These start the real server, on loopback."""

import asyncio
import gzip
import json
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from tritonclient.utils import InferenceServerException

import fmx
from fmx.server.batcher import Batcher
from fmx.server.board import Board
from fmx.server.limits import Refusal
from tests.helpers import COLOURS, encoded, save_colour_model, swatch
from tests.server.serving import call, running

LIMITS = ("--max-body", "100000", "--max-pixels", "10000", "--max-batch", "4", "--patience", "1")


@pytest.fixture(scope="module")
def port(colours):
    with running(colours, *LIMITS) as (_, port):
        yield port


def form(*files):
    part = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n%b\r\n'
    return b"".join(part % file for file in files) + b"--edge--\r\n"


FORM = {"content_type": "multipart/form-data; boundary=edge"}


def test_predict_equals_infer_however_the_picture_is_sent(port, colours, cli):
    picture = swatch((200, 150, 90), "a.png")
    expected = cli("infer", "a.png", "-m", colours, "--top-k", 2, "--json").records[0]
    del expected["path"]
    for body, headers in ((picture, {}), (form(picture), FORM), (gzip.compress(picture), {"content_encoding": "gzip"})):
        assert call(port, "/predict?top_k=2", body, **headers) == (200, expected)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_stock_triton_client(port, colours, binary, compression):
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("colours", "1")
        assert not client.is_model_ready("other") and client.get_server_metadata()["name"] == "fmx"
        assert client.get_model_metadata("colours")["inputs"][0]["shape"] == [-1, 3, 8, 8]
        batch = np.random.default_rng(0).random((3, 3, 8, 8), np.float32)
        expected = fmx.Classifier(colours).logits(batch)
        inputs = [triton.InferInput("input", batch.shape, "FP32").set_data_from_numpy(batch, binary)]
        result = client.infer("colours", inputs, request_id="7", request_compression_algorithm=compression)
        np.testing.assert_allclose(result.as_numpy("logits"), expected, rtol=1e-6)
        assert result.get_response()["id"] == "7"
        wanted = [triton.InferRequestedOutput("logits", binary, class_count=2)]
        classes = client.infer("colours", inputs, outputs=wanted).as_numpy("logits")
        best, first = expected[0].argmax(), classes[0, 0]
        assert classes.shape == (3, 2)
        assert (first.decode() if binary else first) == f"{expected[0, best]:f}:{best}:{COLOURS[best]}"
        with pytest.raises(InferenceServerException, match="no such model"):
            client.infer("other", inputs)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/predict", b"", {}, 400),
        ("/predict?top_k=0", swatch("red"), {}, 400),
        ("/predict", form(b"a", b"b"), FORM, 400),
        ("/predict", b"no parts", FORM, 400),
        ("/predict", b"not gzip", {"content_encoding": "gzip"}, 400),
        ("/predict", b"x", {"content_encoding": "br"}, 415),
        ("/predict", bytes(100_001), {}, 413),
        ("/predict", [bytes(60_000)] * 2, {}, 413),
        ("/predict", gzip.compress(bytes(10**7)), {"content_encoding": "gzip"}, 413),
        ("/predict", encoded(Image.new("L", (101, 100))), {}, 413),
        ("/v2/models/colours/infer", b'{"inputs":[{"name":"input","datatype":"FP32","shape":[5,3,8,8]}]}', {}, 413),
        ("/v2/models/colours/infer", b"[" * 50_000, {}, 400),
        ("/nowhere", None, {}, 404),
    ],
    ids=range(13),
)
def test_refusals_are_json_with_the_right_status(port, path, body, headers, status):
    answer = call(port, path, body, **headers)
    assert answer[0] == status and list(answer[1]) == ["error"]


def test_curl_is_told_that_its_usual_flag_alters_a_picture(port):
    altered = swatch("red").replace(b"\r", b"").replace(b"\n", b"")
    assert "--data-binary" in call(port, "/predict", altered, user_agent="curl/8.5.0")[1]["error"]
    assert "--data-binary" not in call(port, "/predict", altered)[1]["error"]


def test_every_caller_gets_its_own_answer_among_bad_neighbours(port):
    def ask(number):
        status, answer = call(port, "/predict", b"junk" if number % 4 == 3 else swatch(COLOURS[number % 4]))
        return answer["label"] if status == 200 else status

    with ThreadPoolExecutor(24) as callers:
        assert list(callers.map(ask, range(400))) == [*COLOURS, 400] * 100
    assert 'fmx_requests_total{endpoint="predict",status="400"}' in call(port, "/metrics")[1]


def test_waiting_requests_form_a_batch_and_a_full_queue_refuses():
    sizes, started, gate, board = [], threading.Event(), threading.Event(), Board(1)
    board.take(0)
    batcher = Batcher(1, 6, board)

    def run(items):
        sizes.append(len(items))
        return items

    def job(number):
        started.set()
        gate.wait(30)
        if number == 3:
            raise Refusal(400, "bad")
        return number

    async def scenario():
        tasks = [asyncio.create_task(batcher.submit(lambda: job(0), run, 32))]
        await asyncio.to_thread(started.wait, 30)
        tasks += [asyncio.create_task(batcher.submit(lambda n=n: job(n), run, 32)) for n in range(1, 7)]
        await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    answers = [each.status if isinstance(each, Refusal) else each for each in asyncio.run(scenario())]
    assert answers == [0, 1, 2, 400, 4, 5, 503] and sizes == [1, 4]


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (b"", b""),
        (b"POST /predict HTTP/1.1\r\nHost", b""),
        (b"POST /predict HTTP/1.1\r\nHost: fmx\r\nContent-Length: 9\r\n\r\nab", b"408"),
    ],
)
def test_stalled_clients_are_dropped(port, sent, reply):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
        client.sendall(sent)
        assert client.makefile("rb").read()[9:12] == reply


def test_sigterm_finishes_what_was_accepted(colours):
    picture = swatch("blue")
    with running(colours) as (process, port), socket.create_connection(("127.0.0.1", port), timeout=30) as client:
        client.sendall(
            b"POST /predict HTTP/1.1\r\nHost: fmx\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(picture)
        )
        assert b"100" in client.recv(100)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        client.sendall(picture)
        assert b'"label":"blue"' in client.makefile("rb").read()
        assert process.wait(30) == 0


def test_a_large_picture_in_a_small_file_gets_the_same_answer(colours):
    with running(colours) as (_, port):
        small, large = (call(port, "/predict", encoded(Image.new("RGB", (side, side), "red"))) for side in (12, 600))
    assert small == large and small[1]["label"] == "red"


def test_the_api_key(colours, cli, port):
    cli("serve", "-m", colours, "--host", "0.0.0.0").assert_fails("--api-key", "--allow-anonymous")
    cli("serve", "-m", colours, "--port", port).assert_fails("in use")
    with running(colours, "--api-key", "secret\n") as (_, guarded):
        statuses = [
            call(guarded, "/predict", swatch("red"), authorization=f"Bearer {key}")[0] for key in ("", "é", "secret")
        ]
        assert statuses == [401, 401, 200]
        assert "colours" not in call(guarded, "/v2/models/other/ready")[1]["error"]
        assert (call(guarded, "/metrics")[0], call(guarded, "/v2/health/ready")[0]) == (401, 200)


def test_every_described_path_answers(port):
    for path, methods in call(port, "/openapi.json")[1]["paths"].items():
        expected = (400, b"") if "post" in methods else (200, None)
        assert call(port, path.format(name="colours"), expected[1])[0] == expected[0]


def test_requests_of_vanished_clients_are_not_run(googlenet):
    picture = swatch("red")
    with running(googlenet.path, "--threads", "1") as (_, port):
        for _ in range(30):
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.sendall(
                    b"POST /predict HTTP/1.1\r\nHost: fmx\r\nContent-Length: %d\r\n\r\n%b" % (len(picture), picture)
                )
        assert call(port, "/predict", picture)[0] == 200
        assert 'endpoint="predict",status="499"' in call(port, "/metrics")[1]


def test_an_empty_key_is_refused(cli, colours, monkeypatch):
    cli("serve", "-m", colours, "--api-key", " ").assert_fails("key is empty")
    monkeypatch.setenv("FMX_API_KEY", "")
    cli("serve", "-m", colours).assert_fails("key is empty")


def test_an_offer_of_http_2_is_declined_and_answered(port):
    status, answer = call(port, "/predict", swatch("red"), connection="Upgrade, HTTP2-Settings", upgrade="h2c")
    assert (status, answer["label"]) == (200, "red")


def test_endless_headers_are_refused(port):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
        client.sendall(b"GET /v2 HTTP/1.1\r\nHost: fmx\r\nPadding: " + b"x" * 70_000)
        assert b"431" in client.recv(100)


def test_a_key_that_is_not_ascii(colours):
    with running(colours, "--api-key", "clé", "--workers", "1") as (_, port):
        assert [call(port, "/v2", x_api_key=key.encode())[0] for key in ("cl%C3%A9", "cl%C3%A8")] == [200, 401]


def test_a_large_response_arrives_whole_unless_nobody_reads_it():
    labels = tuple(f"{n} {'x' * 10_000_000}" for n in range(3))
    with running(save_colour_model("m.onnx", labels=labels), "--patience", "0.5", "--workers", "1") as (_, port):
        assert call(port, "/v2/models/m")[1]["labels"] == list(labels)
        with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
            client.sendall(b"GET /v2/models/m HTTP/1.1\r\nHost: fmx\r\n\r\n")
            client.recv(1)
            time.sleep(2)
            assert len(client.makefile("rb").read()) < 30_000_000


def test_a_broken_model_is_the_servers_fault_and_its_path_stays_private():
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 3, 8, 8], "data": [0.5] * 192}
    requests = {"/predict": swatch("red"), "/v2/models/secret/infer": json.dumps({"inputs": [tensor]})}
    with running(save_colour_model("secret.onnx", gain=np.nan)) as (_, port):
        for status, answer in (call(port, *request) for request in requests.items()):
            assert status == 500 and "NaN" in answer["error"] and "secret" not in answer["error"]


def test_tags_are_served():
    with running(save_colour_model("m.onnx", task="multi-label")) as (_, port):
        assert call(port, "/predict", swatch("yellow"))[1]["tags"] == ["red", "green"]
