"""Comparing models, gates for CI, reports and heat maps."""

import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fmx
from fmx.core.card import Card, Preprocessing
from fmx.core.statistics import calibration_error, paired_interval
from fmx.graph.packing import pack
from tests.helpers import COLOURS, colour_folders, graph, rows_of, save_colour_model, swatch


def test_two_models_are_compared_on_the_same_pictures(cli, colours):
    for (channel, name), level in product(enumerate(COLOURS), range(200, 210)):
        swatch(tuple(level * (each == channel) for each in range(3)), f"data/{name}/{level}.png")
    swatch("green", "data/red/mislabelled.png")
    Path("data/blue/cut.png").write_bytes(b"")
    swapped = save_colour_model("swapped.onnx", labels=("green", "red", "blue"))
    result = cli("eval", "--data", "data", "-m", colours, "-m", swapped, "--csv", "a.csv", "--html", "a.html", "--json")
    comparison = result.records[1]["comparison"]
    assert [round(31 * each["top1"]) for each in result.records] == [30, 11]
    assert (comparison["won"], comparison["lost"], comparison["difference"]) == (1, 20, -19 / 31)
    assert comparison["interval"][0] < -19 / 31 < comparison["interval"][1] < 0
    by_name = {Path(row["path"]).name: row for row in rows_of("a.csv")}
    assert len(rows_of("a.csv")) == 32 and by_name["cut.png"]["error"]
    odd = by_name["mislabelled.png"]
    assert [odd[key] for key in ("actual", "predicted", "right", "right_2")] == ["red", "green", "false", "true"]
    page = Path("a.html").read_text()
    assert all(words in page for words in ("Evaluation on data", "cut.png", "Reliability", "1 answers won and 20 lost"))


def test_the_paired_interval_covers_the_true_difference():
    draws = np.random.default_rng(0).multinomial(400, (0.03, 0.01, 0.96), 2000)
    covered = [low <= 0.02 <= high for low, high in (paired_interval(won, lost, 400) for won, lost, _ in draws)]
    assert 0.93 < np.mean(covered) < 0.98


@given(st.floats(0.5, 1), st.integers(0, 50))
def test_calibration_error_is_the_gap_between_confidence_and_accuracy(confidence, right):
    error = calibration_error(np.full(50, confidence), np.arange(50) < right)
    assert error == pytest.approx(abs(confidence - right / 50), abs=1e-9)


def test_gates_set_the_exit_status(cli, colours):
    swatch("green", Path(colour_folders("data", count=3)) / "red/wrong.png")
    assert cli("eval", "--data", "data", "-m", colours, "--min-top1", 90).status == 0
    cli("eval", "--data", "data", "-m", colours, "--min-top1", 90.1).assert_fails("90.00%", "--min-top1")
    cli("eval", "--data", "data", "-m", colours, "--min-top1", 0.9).assert_fails("percent", status=2)
    assert cli("profile", colours, "--seconds", 0.02, "--max-latency", 60_000).status == 0
    cli("profile", colours, "--seconds", 0.02, "--max-latency", 1e-6).assert_fails("p99", "batch 1")


def test_csv_honours_top_k(cli, colours):
    swatch((200, 150, 90), "a.png")
    cli("infer", "a.png", "-m", colours, "--csv", "one.csv")
    cli("infer", "a.png", "-m", colours, "--csv", "two.csv", "--top-k", 2)
    assert list(rows_of("one.csv")[0]) == ["path", "index", "label", "confidence", "error"]
    assert [value for key, value in rows_of("two.csv")[0].items() if key.startswith("label")] == ["red", "green"]


def test_of_many_classes_the_failed_ones_come_first_and_no_matrix_row_is_blank(cli, browser):
    names = [f"class {n} {'w' * 30}" for n in range(100)]
    body = "p = GlobalAveragePool(input) f = Flatten(p) logits = Gemm<transB=1>(f, w, b)"
    levels = np.arange(100, dtype=np.float32) * 2 / 255
    model = graph("(float[N,1,8,8] input) => (float[N,100] logits)", body, w=2e3 * levels[:, None], b=-1e3 * levels**2)
    card = Card(labels=tuple(names), preprocessing=Preprocessing(channels=1, size=(8, 8)))
    Path("m.onnx").write_bytes(pack(model, card, "m.onnx").content)
    for number, name in enumerate(names):
        swatch((2 * (number - 30 if number >= 50 else number),) * 3, f"data/{name}/a.png")
    cli("eval", "--data", "data", "-m", "m.onnx", "--html", "eval.html")
    cli("profile", "m.onnx", "--batch", "1,2,3,4,5,6,7,8,9", "--seconds", 0.01, "--html", "profile.html")

    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.goto(Path("eval.html").absolute().as_uri())
    listed = [row.split("\t") for row in page.locator(".classes tr").all_inner_texts()[1:]]
    assert [row[2] for row in listed] == ["0.00%"] * 50 + ["100.00%"] * 50 and listed[0][4] == names[20]
    matrix = page.locator(".matrix tbody tr").all_inner_texts()
    assert matrix and all(re.search(r"\t1\b", row) for row in matrix)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.goto(Path("profile.html").absolute().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    colours = page.locator(".legend").last.locator("span").evaluate_all("all => all.map(each => each.style.color)")
    costs = [float(text) for text in page.locator("details[open] td:nth-child(3)").all_inner_texts()]
    assert len(set(colours)) == 9 and costs == sorted(costs, reverse=True)


@pytest.mark.parametrize("place", [(6, 40), (44, 10)])
def test_a_heat_map_finds_a_planted_cue(cli, place):
    body = "c = Conv(input, w) p = GlobalMaxPool(c) logits = Flatten(p)"
    weight = np.array([[8, -4, -4], [1, 1, 1]], np.float32).reshape(2, 3, 1, 1)
    model = graph("(float[N,3,64,64] input) => (float[N,2] logits)", body, w=weight)
    card = Card(labels=("cue", "none"), preprocessing=Preprocessing(channels=3, size=(64, 64)))
    Path("m.onnx").write_bytes(pack(model, card, "m.onnx").content)
    pixels = np.random.default_rng(0).integers(90, 140, (64, 64, 3), dtype=np.uint8)
    pixels[place[0] : place[0] + 6, place[1] : place[1] + 6] = (255, 0, 0)
    pixels[28:36, 28:36] = (0, 0, 255)  # as striking, and of no use to the model
    Image.fromarray(pixels).save("a.png")
    assert cli("infer", "a.png", "-m", "m.onnx", "--explain", "maps").status == 0
    saved = np.asarray(Image.open("maps/a.png").resize((64, 64))).astype(int)
    for heat in (fmx.explain(pixels, fmx.Classifier("m.onnx")), saved[..., 0] + saved[..., 1] - 2 * saved[..., 2]):
        centre = np.argwhere(heat >= 0.9 * heat.max()).mean(axis=0)
        assert np.abs(centre - np.add(place, 3)).max() < 5
