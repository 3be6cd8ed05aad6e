"""`fmx serve` beside FastAPI, LitServe and mosec, and beside its own in-process rate."""

import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import fmx
from benchmarks import load, subjects
from fmx.data.data_folders import open_dataset
from fmx.reports.pictures import png
from fmx.runtime.model_file import EDGE_MODEL
from fmx.runtime.timing import take_turns

CONNECTIONS, ROUNDS, SECONDS = 32, 3, 3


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
    bodies, peer = pictures(settings), [sys.executable, Path(__file__).parent / "peers/servers.py"]
    peers = {name: [*peer, name.lower(), EDGE_MODEL] for name in ("FastAPI", "LitServe", "mosec")}
    edge = in_turns({"`fmx serve`": fmx_server(EDGE_MODEL), **peers}, bodies, settings.work)
    best_peer = max(edge[name][0] for name in peers)
    rows = [("edge", name, rate, p99, f"{rate / best_peer:.2f}x the best peer") for name, (rate, p99) in edge.items()]

    model = subjects.googlenet(settings)
    rate, p99 = in_turns({"fmx": fmx_server(model)}, bodies, settings.work)["fmx"]
    classifier = fmx.Classifier(model)
    in_process = 1000 * len(bodies) / take_turns({1: lambda: classifier.predict(bodies)}, 0.6)[1].p50_ms
    rows.append(("FP32 GoogLeNet", "`fmx serve`", rate, p99, f"{rate / in_process:.0%} of in-process"))
    return [
        {"Model": model, "Server": name, "Requests/s": f"{rate:,.0f}", "p99 ms": f"{p99:.0f}", "Ratio": ratio}
        for model, name, rate, p99, ratio in rows
    ]
