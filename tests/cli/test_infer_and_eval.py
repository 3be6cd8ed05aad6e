import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

import fmx
from tests.helpers import COLOURS, colour_folders, graph, save_colour_model, swatch


def test_folders_in_a_stable_order_with_bad_files_among_them(cli, colours):
    colour_folders("data", count=40)
    Path("data/green/1.png").write_bytes(b"")
    result = cli("infer", "data", "missing.png", "-m", colours, "--json", "--csv", "out.csv", "--top-k", 2)
    assert result.status == 1 and f"model {colours} on CPUExecutionProvider" in result.err
    assert [each["path"] for each in result.records] == [*sorted(map(str, Path("data").glob("*/*"))), "missing.png"]
    assert [each["path"] for each in result.records if "error" in each] == ["data/green/1.png", "missing.png"]
    good = [each for each in result.records if "error" not in each]
    assert all(each["label"] == Path(each["path"]).parent.name and len(each["top"]) == 2 for each in good)
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == [each.get("label", "") for each in result.records]


def test_users_text_stays_text(cli):
    labels = ("=1+1", "<b>x</b>", "[red]\x1b[2J")
    model = save_colour_model("m.onnx", labels=labels)
    swatch("red", "=cmd.png"), swatch("blue", "data/1/<i>.png"), swatch("blue", os.fsdecode(b"data/0/\xff.png"))
    result = cli("infer", "=cmd.png", "data", "-m", model, "--csv", "out.csv")
    assert "\x1b" not in result.out and r"[red]\x1b[2J" in result.out
    assert Path("out.csv").read_text().splitlines()[1].startswith("'=cmd.png,0,'=1+1,")
    assert r"[red]\x1b[2J" in cli("eval", "--data", "data", "-m", model, "--html", "report.html").out
    page = Path("report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x" not in page and "<i>" not in page


def test_show_input_saves_what_the_model_saw_and_replaces_nothing(cli, colours):
    original = swatch("red", "a/x.png")
    swatch("blue", "b/x.png")
    cli("infer", "a", "b", "-m", colours, "--show-input", "a")
    assert Path("a/x.png").read_bytes() == original
    assert [Image.open(f"a/x-{n}.png").getpixel((7, 7)) for n in (2, 3)] == [(255, 0, 0), (0, 0, 255)]


def test_eval_counts(cli, colours):
    colour_folders("data", names=("Red", "green", "BLUE"), count=3)
    swatch("blue", "data/Red/wrong.png")
    for shade, path in enumerate(Path("data").glob("*/*")):  # or the intervals would count them as copies
        Image.open(path).point(lambda level, shade=shade: level or shade).save(path)
    record = cli("eval", "--data", "data", "-m", colours, "--json", "--html", "report.html").records[0]
    assert (record["model"], record["count"], record["top1"], record["top5"]) == (str(colours), 10, 0.9, 1)
    assert record["top1_interval"] == pytest.approx([0.596, 0.982], abs=1e-3)
    assert [(each["recall"], each["precision"]) for each in record["per_class"]] == [(0.75, 1), (1, 1), (1, 0.75)]
    assert Path("report.html").read_text().count("data:image/png") == 1


def test_eval_refuses_labels_that_do_not_match(cli, colours):
    cli("eval", "--data", colour_folders("data", names=("red", "green", "navy")), "-m", colours).assert_fails("'navy'")
    cli("eval", "--data", "data/red", "-m", colours).assert_fails("no labels")


def test_the_python_api_takes_any_kind_of_picture(colours):
    classifier, pixels = fmx.Classifier(colours), np.full((5, 5, 3), (0, 0, 255), np.uint8)
    pictures = [swatch("red", "r.png"), "r.png", Path("r.png"), Image.new("RGB", (3, 9), "green"), pixels]
    assert [each.label for each in classifier.predict(pictures)] == ["red", "red", "red", "green", "blue"]
    assert [len(classifier.predict(each)) for each in ("r.png", pixels, np.stack([pixels] * 2), [])] == [1, 1, 2, 0]
    with pytest.raises(fmx.FmxError, match=r"gone\.png"):
        classifier.predict(["r.png", "gone.png"])


def test_a_stream_reads_only_a_little_ahead(colours):
    pictures = iter([swatch("red")] * 100_000)
    next(fmx.Classifier(colours, threads=2).stream(pictures))
    assert len(list(pictures)) > 99_000


def test_the_runtime_loads_no_heavy_library_and_turns_telemetry_off(colours):
    script = (
        "import os, sys; from fmx.cli.main import run\n"
        f"assert run(['eval', '--data', 'data', '-m', {str(colours)!r}]) == 0\n"
        "assert not {'torch', 'onnx', 'scipy'} & set(sys.modules) and os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    colour_folders("data", COLOURS)
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "ORT_DISABLE_TELEMETRY": "0"})


def test_a_missing_extra_prints_the_pip_line(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "granian", None)
    for name in ("listener", "supervisor"):
        monkeypatch.delitem(sys.modules, f"fmx.server.{name}", raising=False)
    monkeypatch.delattr("fmx.server.listener", raising=False)
    cli("serve", "-m", "missing.onnx").assert_fails("pip install", "[serve]")


@pytest.mark.parametrize("arguments", [("infer",), ("infer", "x", "--top-k", 0), ("profile", "--batch", "a"), ("fly",)])
def test_wrong_usage_is_one_line(cli, arguments):
    result = cli(*arguments)
    result.assert_fails("--help", status=2)
    assert len(result.err.splitlines()) == 1


def test_open_files_and_bytearrays_are_one_picture(colours):
    content = swatch("blue", "b.png")
    with open("b.png", "rb") as file:
        assert [fmx.Classifier(colours).predict(each)[0].label for each in (file, bytearray(content))] == ["blue"] * 2


@pytest.mark.parametrize("victim", ["data/labels.csv", "data/a.png"])
def test_a_report_never_replaces_the_data(cli, colours, victim):
    swatch("red", "data/a.png")
    Path("data/labels.csv").write_text("a.png,red")
    before = Path(victim).read_bytes()
    cli("infer", "data", "-m", colours, "--csv", victim).assert_fails("another output")
    cli("eval", "--data", "data", "-m", colours, "--html", victim).assert_fails("another output")
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize("ending", ["Softmax", "LogSoftmax", "Identity"])
def test_softmax_is_applied_exactly_once(ending):
    model = graph("(float[N,3,8,8] x) => (float[N,3] y)", f"p = GlobalAveragePool(x) f = Flatten(p) y = {ending}(f)")
    ir.save(model, "m.onnx")
    classifier = fmx.Classifier("m.onnx", labels=COLOURS, preprocessing={"mean": [0], "std": [1]})
    assert classifier.predict(swatch("red"))[0].confidence == pytest.approx(np.e / (np.e + 2))
