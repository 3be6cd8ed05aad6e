import contextlib
import json
from pathlib import Path

import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmx
from fmx.core.card import Card, Preprocessing, parse_card
from fmx.core.errors import FmxError
from tests.helpers import COLOURS, colour_graph, save_colour_model, swatch

JSON = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4)
RECIPE = Preprocessing(channels=3, size=(8, 8))


@given(st.lists(st.text()), st.integers(1, 4096), st.floats(0.25, 1), st.floats(-9, 9))
def test_cards_round_trip(labels, side, crop, mean):
    card = Card(labels=tuple(labels), preprocessing=Preprocessing(channels=1, size=(side, 1), crop=crop, mean=(mean,)))
    assert parse_card(card.to_json()) == card


@given(st.sampled_from(Card.__struct_fields__ + Preprocessing.__struct_fields__), JSON)
def test_a_damaged_card_is_refused_or_usable(field, value):
    content = json.loads(Card(labels=COLOURS, preprocessing=RECIPE).to_json())
    (content if field in content else content["preprocessing"])[field] = value
    with contextlib.suppress(FmxError):
        card = parse_card(json.dumps(content))
        assert parse_card(card.to_json()).preprocessing == card.preprocessing


def test_a_newer_card_and_a_truncated_file_name_the_cause(cli, colours):
    newer = colours.read_bytes().replace(b'"version":2', b'"version":3')
    Path("newer.onnx").write_bytes(newer)
    cli("infer", "x.png", "-m", "newer.onnx").assert_fails("version 3", "upgrade")
    Path("cut.onnx").write_bytes(newer[:100])
    cli("infer", "x.png", "-m", "cut.onnx").assert_fails("cut.onnx", "not a whole")


@pytest.mark.parametrize("batch", ["N", 1, 4])
def test_someone_elses_file_works_once_it_is_described(cli, batch):
    ir.save(colour_graph(batch), "foreign.onnx")
    Path("labels.txt").write_text("\n".join(COLOURS))
    paths = [f"{n}.png" for n in range(21)]
    for path, colour in zip(paths, COLOURS * 7, strict=True):
        swatch(colour, path)
    cli("infer", *paths, "-m", "foreign.onnx").assert_fails("no fmx card", "--labels", "--mean, --std")
    result = cli("infer", *paths, "-m", "foreign.onnx", "--labels", "labels.txt", "--mean", 0, "--std", 1, "--json")
    assert [record["label"] for record in result.records] == list(COLOURS * 7)


def test_a_running_classifier_keeps_its_model_when_the_file_is_replaced():
    classifier = fmx.Classifier(save_colour_model("model.onnx"))
    save_colour_model("model.onnx", gain=-10)
    assert [each.label for each in classifier.predict(map(swatch, COLOURS))] == list(COLOURS)
