"""Classes, splits and table rows each have one reading, or give an error that names both."""

import json
import shutil
from pathlib import Path

import pytest

import fmx
from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.data.class_matching import class_readings, distinct_classes
from fmx.data.data_folders import open_dataset
from fmx.data.labels import read_labels
from tests.helpers import COLOURS, colour_folders, swatch


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        (["c++", "c", "C#"], ("C", "C++", "C#"), [[1, 0, 2]]),
        (["a", "A"], ("A", "a"), [[1, 0]]),
        (["cafe\u0301"], ("tea", "Caf\u00e9"), [[1]]),
        (["1_5 l"], ("15 l", "1.5 l"), [[1]]),
        (["01", "2.0"], ("2", "10", "1"), [[2, 0]]),
        (["1", "3"], COLOURS, [[0, 2]]),
        (["0", "2"], COLOURS, [[0, 2]]),
        (["1", "2"], COLOURS, [[1, 2], [0, 1]]),
    ],
)
def test_classes_match(names, labels, expected):
    assert class_readings(names, Card(labels=labels)) == expected


@pytest.mark.parametrize(
    ("names", "labels"),
    [(["C++"], ("C", "D")), (["A-"], ("A", "A+")), (["0", "1"], ("1", "2")), (["re-sign", "resign"], ("resign", "x"))],
)
def test_classes_that_only_look_alike_do_not(names, labels):
    with pytest.raises(FmxError, match=r"not among|could be two"):
        class_readings(names, Card(labels=labels))


@pytest.mark.parametrize("first", [0, 1])
def test_numbers_that_could_count_from_either_are_settled_by_the_model_or_refused(colours, first):
    for count in (1, 10):
        for number in range(count):
            swatch(COLOURS[1 - first], f"data/1/{number}.png"), swatch(COLOURS[2 - first], f"data/2/{number}.png")
        if count == 1:
            with pytest.raises(FmxError, match="'green' if its numbers count from 0, and 'red' if from 1"):
                fmx.evaluate("data", colours)
    assert fmx.evaluate("data", colours).top1 == 1


def test_spellings_of_one_class_are_one():
    assert distinct_classes(["Bag", "bag", "caf\u00e9", "cafe\u0301", "C", "C++"]) == ("Bag", "caf\u00e9", "C", "C++")
    with pytest.raises(FmxError, match="two letters"):
        distinct_classes(["a", "A"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0 red\n1 green\n2 blue"),
        ("a.txt", "3: blue\n1: red\n2: green"),
        ("a.txt", "n00000003 red\nn00000002 green\nn00000001 blue"),
        ("a.csv", "3,blue\n2,green\n1,red"),
        ("a.csv", "Colours\n\nid;name;count;note\n2;blue;9;x\n1;green;9;y\n0;red;9;z"),
        ("a.csv", "label\nred\ngreen\nblue"),
        ("a.json", json.dumps({"id2label": {"2": "blue", "0": "red", "1": "green"}, "hidden_size": 3})),
        ("a.json", json.dumps({"blue": 2, "green": 1, "red": 0})),
        ("a.json", json.dumps({str(n): [f"n0000000{n}", colour] for n, colour in enumerate(COLOURS)})),
    ],
)
def test_label_files(name, text):
    Path(name).write_text(text)
    assert read_labels(name).labels == COLOURS


def test_numbers_that_belong_to_the_names_stay_and_a_gap_is_an_error():
    Path("a.txt").write_text("1 star\n2 stars\n3 stars")
    assert read_labels("a.txt").labels == ("1 star", "2 stars", "3 stars")
    Path("a.csv").write_text("0,red\n1,green\n3,blue")
    with pytest.raises(FmxError, match="no gap"):
        read_labels("a.csv")


def contents(split):
    data = open_dataset("data", split)
    return [(Path(data.name(n)).stem[-1], data.classes[data.targets[n]]) for n in range(len(data))]


FLAT = "1.png 2.png 3.png"


@pytest.mark.parametrize(
    ("files", "tables"),
    [
        ("training_set/a/1.png training_set/b/2.png test_set/a/3.png", {}),
        ("seg_train/seg_train/a/1.png seg_train/seg_train/b/2.png seg_test/seg_test/a/3.png seg_pred/x/4.png", {}),
        ("archive/Train/a/1.png archive/Train/b/2.png archive/eval/a/3.png", {}),
        ("train/a/1.png train/b/2.png valid/a/3.png test/unknown/4.png", {}),
        ("001.png 002.png 003.png", {"labels.csv": "id,label,set\n1,a,train\nC:\\x\\002.png,b,train\n3,a,val"}),
        ("a/train/1.png b/train/2.png a/test/3.png", {}),
        (FLAT, {"labels.csv": "id,label,Usage\n1,a,Training\n2,b,Training\n3,a,PublicTest"}),
        (FLAT, {"labels.csv": ",name,label,is_valid\n0,1.png,a,False\n1,2.png,b,False\n2,3.png,a,True"}),
        (FLAT, {"labels.csv": "file,a,b,set\n1.png,1,0,train\n2.png,0,1,train\n3.png,1,0,dev"}),
        ("train_1.png train_2.png test_3.png", {"labels.csv": "train_1,a\ntrain_2,b\ntest_3,a"}),
        ("x/train/1.png x/train/2.png x/val/3.png", {"labels.csv": "x/train/1.png,a\nx/train/2.png,b\nx/val/3.png,a"}),
        ("train/1.png train/2.png test/1.png test/3.png", {"train.csv": "id,y\n1,a\n2,b", "test.csv": "id,y\n3,a"}),
        (
            "train/1.png train/2.png valid/3.png",
            {
                "train/_classes.csv": "filename, a, b\n1.png, 1, 0\n2.png, 0, 1",
                "valid/_classes.csv": "f,a,b\n3.png,1,0",
            },
        ),
    ],
)
def test_splits_are_recognised_wherever_they_are_named(files, tables):
    for name in files.split():
        swatch("red", f"data/{name}")
    for name, text in tables.items():
        Path("data", name).write_text(text)
    assert (contents("train"), contents("test")) == ([("1", "a"), ("2", "b")], [("3", "a")])


def test_a_column_that_marks_nothing_and_a_test_table_with_no_labels(colours):
    swatch("red", "data/1.png"), swatch("blue", "data/2.png")
    Path("data/train.csv").write_text("file,Unlabeled,red\n1.png,0,1")
    Path("data/test.csv").write_text("file,width,height\n2.png,12,12")
    assert fmx.evaluate("data", colours).top1 == 1


def test_a_class_may_be_called_train():
    colour_folders("data", ("train", "test tube", "car"), count=1)
    assert open_dataset("data", "train").classes == ("car", "test tube", "train")


@pytest.mark.parametrize("names", [("fold1", "fold2"), ("train", "unseen")])
def test_folders_that_could_be_splits_or_classes_are_refused(names):
    for name in names:
        colour_folders(f"data/{name}")
    with pytest.raises(FmxError, match="could be classes, or splits"):
        open_dataset("data", "train")


def test_copies_are_no_new_evidence(cli, colours):
    colour_folders("data/train"), colour_folders("data/test", count=1)
    alone = fmx.evaluate("data", colours)
    shutil.copy("data/train/red/0.png", "data/test/blue/leaked.png")
    for number in range(30):
        shutil.copy(f"data/test/{COLOURS[number % 3]}/0.png", f"data/test/{COLOURS[number % 3]}/copy{number}.png")
    result = cli("eval", "--data", "data", "-m", colours, "--json")
    assert result.records[0]["top1"] == 1 and result.records[0]["top1_interval"] == list(alone.top1_interval)
    assert result.err.count("duplicates") == 2
    cli("optimize", "-m", colours, "--data", "data/test", "-o", "o.onnx").assert_fails("the data has 4")
