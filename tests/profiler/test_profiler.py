import time
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

import fmx
from fmx.runtime.timing import Timing, paired_ms, take_turns
from tests.helpers import COLOURS, save_colour_model, swatch


def test_contenders_take_turns_after_warm_up():
    calls = []
    timings = take_turns({name: lambda name=name: calls.append(name) for name in "ab"}, 0.003)
    assert "".join(name for name, _ in groupby(calls)) == "ababab"  # ab to warm up, then ab, ba, ab
    assert len(calls) > sum(len(timing.milliseconds) for timing in timings.values())


def test_calls_that_outlast_a_turn_get_fewer_rounds():
    assert len(take_turns({"slow": lambda: time.sleep(0.02)}, 0.1, turn_seconds=0.001)["slow"].turns) <= 10


def test_statistics():
    timing = Timing([[0.001, 0.003], [0.002, 0.002, 0.002]])
    assert timing.p50_ms == pytest.approx(2) and timing.calls_per_second == pytest.approx([500, 500])
    assert Timing([[0.001] * 50, [0.004, 0.004, 0.9]]).typical_ms == pytest.approx(2)


def test_paired_times_ignore_the_machines_changes_of_speed():
    paces, stalls = np.array([1, 3, 3, 1, 1, 1, 3]), np.array([1, 1, 1, 1, 9, 1, 1])
    seconds = {"quick": 0.001 * paces * stalls, "slow": 0.002 * paces}
    times = paired_ms({name: Timing(each[:, None].tolist()) for name, each in seconds.items()})
    assert times["slow"] / times["quick"] == pytest.approx(2) and 1 < times["quick"] < 3


def test_a_line_for_each_model_and_batch(cli, colours, small):
    records = cli("profile", colours, small[1].path, "--batch", "1,3", "--seconds", 0.02, "--json").records
    assert [(Path(each["model"]).stem, each["batch"]) for each in records] == [
        ("colours", 1),
        ("colours", 3),
        ("small", 1),
        ("small", 3),
    ]
    for each in records:
        assert each["provider"] == "CPUExecutionProvider" and 0 < each["p50_ms"] <= each["p90_ms"] <= each["p99_ms"]
        assert min(each[key] for key in ("images_per_second", "cold_start_ms", "decode_ms", "end_to_end_ms")) > 0


def test_layers_bear_pytorchs_names(cli, googlenet):
    result = cli(
        "profile", googlenet.path, "--batch", 1, "--seconds", 0.02, "--layers", "--html", "page.html", "--json"
    )
    layers = {layer["name"]: layer for layer in result.records[0]["layers"]}
    assert sum(layer["flops"] for layer in layers.values()) == fmx.inspect(googlenet.path).flops
    assert layers["block4.2.p2_1"]["block"] == "block4.2"
    page = Path("page.html").read_text()
    assert page.count("<svg") == 2 and "block4.2.p3_2" in page and "http" not in page


def test_the_tuned_plan_is_used_for_that_model_only(colours):
    tuning = fmx.tune(save_colour_model("tuned.onnx", gain=7), seconds=0.003)
    classifier = fmx.Classifier("tuned.onnx")
    assert classifier.pool.plan == tuning.best.plan
    assert [each.label for each in classifier.predict(map(swatch, COLOURS * 30))] == list(COLOURS * 30)
    tuning.saved_to.write_text('{"batch": 7, "threads": 1, "sessions": 1}')
    assert (fmx.Classifier("tuned.onnx").pool.plan.batch, fmx.Classifier(colours).pool.plan.batch) == (7, 32)


def test_an_impossible_latency_is_an_error(cli, colours):
    cli("profile", colours, "--tune", "--max-latency", 1e-9, "--seconds", 0.003, "--threads", 1).assert_fails("no plan")
