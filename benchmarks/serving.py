"""`fmx serve` beside FastAPI, LitServe and mosec."""

import io
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import load, subjects
from benchmarks.flowers import fast_resnet, full_hd
from fmx.data.data_folders import open_dataset
from fmx.reports.pictures import png
from fmx.runtime.model_file import EDGE_MODEL

CONNECTIONS, ROUNDS, SECONDS = 32, 5, 2


def pictures(settings, count=64):
    test = open_dataset(settings.data, "test")
    return [png(test.picture(number)) for number in range(count)]


def fmx_server(model, *options):
    return [*subjects.FMX, "serve", "-m", model, *options, "--port"]


def in_turns(commands, bodies, work):
    """Return each server's median rate and p99. All but the one under load are paused, since some poll while idle."""
    with ExitStack() as stack:
        servers = {}
        for name, command in commands.items():
            sent, kind = (list(map(load.as_form, bodies)), load.FORM) if name == "LitServe" else (bodies, load.RAW)
            process, port = stack.enter_context(load.server(command, sent[0], kind))
            load.wrk(port, sent, kind, CONNECTIONS, 2, work)
            os.killpg(process.pid, signal.SIGSTOP)
            servers[name] = process, port, sent, kind
        results = {name: [] for name in commands}
        for _ in range(ROUNDS):
            for name, (process, port, sent, kind) in servers.items():
                os.killpg(process.pid, signal.SIGCONT)
                time.sleep(0.5)
                results[name].append(load.wrk(port, sent, kind, CONNECTIONS, SECONDS, work))
                time.sleep(0.5)
                os.killpg(process.pid, signal.SIGSTOP)
    return {name: np.median(rounds, axis=0) for name, rounds in results.items()}


def run(settings):
    peer = [sys.executable, Path(__file__).parent / "peers/servers.py"]
    cases = {
        "Thumbnails, edge model": (EDGE_MODEL, pictures(settings)),
        "1080p JPEGs, optimized ResNet-18": (fast_resnet(settings), [jpeg(each) for each in full_hd(settings, 32)]),
    }
    rows = []
    for case, (model, bodies) in cases.items():
        peers = {name: [*peer, name.lower(), model] for name in ("FastAPI", "LitServe", "mosec")}
        results = in_turns({"`fmx serve`": fmx_server(model), **peers}, bodies, settings.work)
        best = max(results[name][0] for name in peers)
        rows += [
            {
                "Load": case,
                "Server": name,
                "Requests/s": f"{rate:,.0f}",
                "p99 ms": f"{p99:.0f}",
                "Of the best peer": f"{rate / best:.2f}x",
            }
            for name, (rate, p99) in results.items()
        ]
    return rows


def jpeg(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()
