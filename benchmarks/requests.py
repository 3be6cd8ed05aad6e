"""One picture at a time and under load, through HTTP and through Python: small and large, on two models."""

import http.client
from contextlib import closing
from functools import partial

import fmx
from benchmarks import load
from benchmarks.flowers import fast_resnet
from benchmarks.folders import large_jpegs, small_pngs
from benchmarks.serving import fmx_server
from fmx.runtime.model_file import EDGE_MODEL
from fmx.runtime.timing import take_turns

CONNECTIONS, SECONDS = 8, 3


def post(connection, body):
    connection.request("POST", "/predict", body)
    response = connection.getresponse()
    assert b'"label"' in response.read()


def run(settings):
    resnet = fast_resnet(settings)
    folders = {"small": small_pngs(settings, 1), "large": large_jpegs(settings, 1)}
    bodies = {name: next(folder.glob("*/*")).read_bytes() for name, folder in folders.items()}
    return [
        {"Model": name, "Picture": size, **measure(model, body, settings.work)}
        for name, model in (("edge", EDGE_MODEL), ("optimized ResNet-18", resnet))
        for size, body in bodies.items()
    ]


def measure(model, body, work):
    classifier = fmx.Classifier(model)
    with load.server(fmx_server(model), body) as (process, port):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            ways = {"Python": partial(classifier.predict, body), "HTTP": partial(post, connection, body)}
            timings = take_turns(ways, 1)
        rate, _ = load.wrk(port, [body], load.RAW, CONNECTIONS, SECONDS, work)
        megabytes = load.megabytes(process)
    return {
        "Python, ms": f"{timings['Python'].p50_ms:.2f}",
        "HTTP, ms": f"{timings['HTTP'].p50_ms:.2f}",
        "Requests/s": f"{rate:,.0f}",
        "Server MB": f"{megabytes:.0f}",
    }
