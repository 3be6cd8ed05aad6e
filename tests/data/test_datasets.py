import contextlib
import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.data.class_matching import class_readings, only_reading
from fmx.data.data_folders import open_dataset
from fmx.data.idx import IdxFile
from fmx.data.labels import FASHION_MNIST, read_labels
from tests.helpers import colour_folders, idx_bytes, noisy_sample, sample, save_idx, swatch

NAMES = st.lists(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1), min_size=1, max_size=5)


def match_classes(names, card):
    return only_reading(names, class_readings(names, card), card)


def contents(folder, split="test"):
    data = open_dataset(folder, split)
    return [(Path(data.name(n)).name, data.classes[data.targets[n]]) for n in range(len(data))]


@given(arrays(np.uint8, array_shapes(max_dims=4)), st.booleans())
def test_idx_round_trip(array, packed):
    path = Path("data.gz" if packed else "data")
    path.write_bytes(gzip.compress(idx_bytes(array)) if packed else idx_bytes(array))
    np.testing.assert_array_equal(IdxFile(path).read(0, len(array)), array)


@given(st.binary(max_size=30), st.integers(0, 30), st.sampled_from(["data", "data.gz"]))
def test_a_damaged_idx_file_is_refused_or_consistent(noise, kept, name):
    content = idx_bytes(np.ones((2, 3, 3)))
    Path(name).write_bytes((gzip.compress(content) if name.endswith("gz") else content)[:kept] + noise)
    with contextlib.suppress(FmxError):
        file = IdxFile(Path(name))
        assert file.read(0, len(file)).shape == file.shape


@given(NAMES, st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \r\n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_labels_read_the_same_however_they_are_saved(names, newline, encoding):
    Path("labels.txt").write_bytes((newline.join(names) + newline).encode(encoding))
    assert read_labels("labels.txt").labels == tuple(names)


@given(st.binary(max_size=40))
def test_any_labels_file_is_read_or_refused(content):
    Path("labels.txt").write_bytes(content)
    with contextlib.suppress(FmxError):
        assert all(read_labels("labels.txt").labels)


@pytest.mark.parametrize(
    "table",
    [
        'file,label\na.png,"coat, long"\nb.png,bag\n',
        '\ufefffile,label\r\n\r\nb.png,bag\r\n,\r\na.png,"coat, long"',
        "file;label\na.png;coat, long\nb.png;bag\n",
        "a.png\tcoat, long\nb.png\tbag\n",
        'My pictures\n\nid,Label,File\n1, "coat, long", a.png\n2,bag,.\\b.png\n',
    ],
)
def test_labels_csv_as_people_save_it(table):
    swatch("red", "data/a.png"), swatch("red", "data/b.png")
    Path("data/labels.csv").write_bytes(table.encode())
    assert sorted(contents("data")) == [("a.png", "coat, long"), ("b.png", "bag")]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("gone.png,x\na.png,y", "line 1: .* does not exist"),
        ("a.png,x\na.png,y", "two different"),
        ("file,label\ngone,x\na.png,y", "line 2: .* does not exist"),
        ("file,label\na.png,", "line 2: it needs one label"),
        ("file,label\na.png,coat, long", "quote"),
        ('file,label\na.png,"x\nb.png,y', "line 2.*quotation"),
        ('file,label\na.png,"x\nb.png,y"', "line 2.*swallows"),
        ("a.png,x\n./a.png,x", "line 2: .*line 1 in another way"),
        ("file,label,split\na.png,x,fold3", "line 2: 'fold3' is no split"),
        ("file,cat,dog\na.png,1,1", "line 2.*multi-label"),
        ("a.png,1,2", "which column"),
    ],
)
def test_a_wrong_labels_csv_is_an_error(table, cause):
    swatch("red", "data/a.png")
    Path("data/labels.csv").write_text(table)
    with pytest.raises(FmxError, match=cause):
        open_dataset("data", "test")


def test_system_files_are_skipped_and_never_a_class():
    colour_folders("data", count=1)
    for junk in (".DS_Store", "red/._0.png", "red/Thumbs.db", "notes.txt", "__MACOSX/red/0.png", "empty/readme.txt"):
        Path("data", junk).parent.mkdir(parents=True, exist_ok=True)
        Path("data", junk).write_text("junk")
    swatch("red", "data/red/no-extension")
    Path("data/red/loop").symlink_to("..")
    assert contents("data") == [("0.png", "blue"), ("0.png", "green"), ("0.png", "red"), ("no-extension", "red")]


def test_each_command_gets_its_own_split():
    swatch("red", "data/train/a/1.png"), swatch("red", "data/test/a/2.png")
    assert (contents("data", "train"), contents("data", "test")) == ([("1.png", "a")], [("2.png", "a")])


def test_classes_match_by_name_alias_or_index():
    card = Card(labels=("T-shirt/top", "tench, Tinca tinca", "crane", "crane"), aliases={"n03": 3})
    assert match_classes(["t_shirt_top", "Tench", "n03"], card) == [0, 1, 3]
    assert match_classes(["02", "0"], card) == [2, 0]
    assert match_classes(["1", "2"], Card(labels=("2", "1"))) == [1, 0]
    for names, cause in ((["dog"], "not among"), (["5"], "not among"), (["crane"], "more than one")):
        with pytest.raises(FmxError, match=cause):
            match_classes(names, card)


def test_idx_labels_must_fit_the_model():
    assert sample().classes == FASHION_MNIST
    reordered = sample().matched_to(Card(labels=tuple(sorted(FASHION_MNIST))))
    assert reordered.classes[reordered.targets[0]] == "Ankle boot"
    with pytest.raises(FmxError, match="not among"):
        sample().matched_to(Card(labels=tuple("abcdefghij")))
    with pytest.raises(FmxError, match="10 classes, but the model has 1000"):
        sample().matched_to(Card(labels=tuple(map(str, range(1000)))))
    with pytest.raises(FmxError, match="3 labels for 200"):
        open_dataset(save_idx("short", noisy_sample(1)[0], np.zeros(3)), "train")


@pytest.mark.parametrize("table", ["0,a\n1,b c", "id;name\n1;b c\n0;a", "a;\nb c;", '"a"\n"b c"', "a,0\nb c,1"])
def test_labels_from_a_csv_file(table):
    Path("names.csv").write_text(table)
    assert read_labels("names.csv").labels == ("a", "b c")


@pytest.mark.parametrize(
    "table", ["train/1.png,a\ntest/2.png,a", "file,label,split\ntrain/1.png,a,Train\ntest/2.png,a,val"]
)
def test_one_table_for_both_splits(table):
    swatch("red", "data/train/1.png"), swatch("red", "data/test/2.png")
    Path("data/labels.csv").write_text(table)
    assert (contents("data", "train"), contents("data", "test")) == ([("1.png", "a")], [("2.png", "a")])


def test_splits_among_other_folders():
    for path in ("train/a/1.png", "val/a/2.png", "test/3.png", "previews/4.png"):
        swatch("red", f"data/{path}")
    assert (contents("data", "train"), contents("data", "test")) == ([("1.png", "a")], [("2.png", "a")])
    save_idx(save_idx("idx", np.ones((5, 2, 2)), np.ones(5)), np.ones((3, 2, 2)), np.ones(3), split="val")
    Path("idx/t10k-images-idx3-ubyte").mkdir()
    assert [len(open_dataset("idx", split)) for split in ("train", "test")] == [5, 3]
