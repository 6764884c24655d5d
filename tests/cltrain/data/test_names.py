"""No row, class name or number is dropped, merged or changed on the way in."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import cltrain
from cltrain.data.dataset import Dataset
from cltrain.data.read import manifest, sources
from cltrain.errors import Notice
from cltrain.options import sweep_file
from cltrain.options.run import Config
from cltrain.sweep import study


def entries(folder, text, encoding="utf-8"):
    for name in ("a.png", "b.png", "c d.png"):
        (folder / name).touch()
    (folder / "list.txt").write_bytes(text.encode(encoding))
    found = manifest.read(folder / "list.txt").entries
    return [(entry.path[len(str(folder)) + 1 :], entry.label) for entry in found]


@given(
    separator=st.sampled_from([" ", "  ", "\t", ",", ", ", ";", "|"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "# photos\n", "Foto Klasse\n"]),
    quote=st.sampled_from(["", '"']),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_list_without_a_header(tmp_path_factory, separator, ending, title, quote, encoding):
    rows = [("a.png", "007"), ("b.png", "café"), ("c d.png", "big dog")]
    lines = (separator.join(quote + cell + quote for cell in row) + ending for row in rows)
    assert entries(tmp_path_factory.mktemp("list"), title + "".join(lines), encoding) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('path,label,note\na.png,x,"blurred\nb.png,y,fine', "line 2 opens a quote"),
        ('path,label,note\na.png,x,"blurred\nb.png,y,5"\n', "line 2 opens a quote"),
        ('path,label,note\na.png,x,"' + "long\n" * 40_000, "line 2 opens a quote"),
        ("a.png,x\npath,label\nb.png,y", "line 1 names an image, but lies above the header"),
        ("path,label\na.png,1\nb.png,1.0", r"line 2 has the label 1 and line 3 has 1\.0"),
        ("path,label\na.png,big dog\nb.png,big  dog", "spell them alike"),
        ("path,label\na.png,oak\nb.png,oak.", "drop the period"),
        ("path,label,is_test\na.png,x,0\nb.png,x,1\na.png,y,?", r"line 4 has \? where 0 or 1"),
        ("id,Foto,species\n,,(Latin)\n1,a.png,oak", "line 2 has no path"),
        ("path,label\na.png,#N/A", "a spreadsheet wrote"),
        ("path,label\na.png,1.23E+11", "a spreadsheet wrote"),
        ("a.png 1 0\nb.png 2 1", "more than a path and a label"),
        ("a.png 1\nb 2", "line 2 names no image"),
    ],
    ids=range(13),
)
def test_a_list_that_would_lose_something_is_refused(tmp_path, text, message):
    with pytest.raises(cltrain.InputError, match=message):
        entries(tmp_path, text)


@pytest.mark.parametrize("odd", ["?", "#DIV/0!", "about 1"])
def test_a_task_that_looks_like_a_slip_is_named(tmp_path, odd):
    with pytest.warns(
        Notice, match=f"line 3 of .* has the task {re.escape(odd)}, which becomes a task"
    ):
        entries(tmp_path, f"path,label,task\na.png,x,1\nb.png,y,{odd}\nc d.png,z,2")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "tasks", [("1", "2", "3"), ("door", "gate", "yard"), ("1", "", "2"), ("1", "NaN", "2")]
)
def test_ordinary_tasks_get_no_notice(tmp_path, tasks):
    text = "path,label,task\na.png,x,{}\nb.png,x,{}\nc d.png,z,{}".format(*tasks)
    assert len(entries(tmp_path, text)) == 3


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1", "1.0", "1.1"], ["1", "1.0", "1.1"]),
        (["1.0", "2.0", "1.0"], ["1", "2", "1"]),
        (["big\xa0dog", "big dog\0", "\u200bbig dog"], ["big dog"] * 3),
        (['x,"two\nlines"', "y", "z"], ["x", "y", "z"]),
    ],
)
def test_the_labels_of_a_manifest(tmp_path, cells, labels):
    text = "path,label,note\n" + "".join(f"a.png,{cell}\n" for cell in cells)
    assert [label for _, label in entries(tmp_path, text)] == labels


@pytest.mark.parametrize("mark", ["", "nan", "NaN", "<NA>", "n/a"])
def test_a_missing_label_is_no_class(tmp_path, mark):
    with pytest.warns(Notice, match="1 rows of .* have no label and are not used, from line 3"):
        found = entries(tmp_path, f"path,label\na.png,1.0\nb.png,{mark}\nc d.png,2.0")
    assert found == [("a.png", "1"), ("c d.png", "2")]
    with pytest.raises(cltrain.InputError, match=r"sample 1 of y_train has '.*' in place of a"):
        Dataset.from_arrays((np.eye(2), np.array(["cat", mark])))


@pytest.mark.filterwarnings("ignore::cltrain.errors.Notice")
def test_a_stored_run_keeps_its_class_nan_and_its_split(tmp_path):
    entries(tmp_path, "path,label,is_valid\na.png,cat,0\nb.png,nan,1")
    found = manifest.read(tmp_path / "list.txt", revision=3).entries
    assert [(entry.label, entry.part) for entry in found] == [("cat", "train"), ("nan", "train")]


def test_a_line_break_in_the_first_row_below_a_users_own_header(tmp_path):
    text = 'Foto,note,species\na.png,"two\nlines",oak\nb.png,,elm'
    assert entries(tmp_path, text) == [("a.png", "oak"), ("b.png", "elm")]


def test_a_label_that_may_be_missing_is_named(tmp_path):
    with pytest.warns(Notice, match="line 3 of .* has the label NA"):
        entries(tmp_path, "path,label\na.png,EU\nb.png,NA")
    with pytest.raises(cltrain.InputError, match="sample 1 of y_train has no label"):
        Dataset.from_arrays((np.eye(2), ["cat", float("nan")]))


@given(st.lists(st.integers(0, 25), min_size=1, unique=True))
def test_digits_as_text_look_up_their_names(labels):
    x, y = np.eye(len(labels)), np.array(labels).astype(str)
    letters = [chr(ord("a") + n) for n in range(26)]
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y, "class_names": letters}
    dataset = Dataset.from_arrays(arrays)
    assert [dataset.class_names[n] for n in dataset.train.labels] == [letters[n] for n in labels]


def test_data_sets_that_number_their_classes_differently():
    def named(classes):
        part = data.TensorDataset(torch.ones(len(classes), 1), torch.arange(len(classes)))
        part.classes = classes
        return part

    train, test = named(["ant", "bee", "cat"]), named(["ant", "cat"])
    assert sources.load(Config(), (train, test)).test.labels.tolist() == [0, 2]
    with pytest.raises(cltrain.InputError, match="list different classes"):
        sources.load(Config(), train + test)


def test_a_config_keeps_names_and_reads_numbers_as_flags_do(tmp_path):
    names = ["007", "01", "1.10", "no", "null", "1_000", "12:30", "2024-01-02"]
    text = f"class_order: [{', '.join(names)}]\nseed: 010\nsteps:\nsweep: {{lr: [0.010, 1.0e-3]}}"
    (file := tmp_path / "a.yaml").write_text(text)
    runs = study.plan_runs(sweep_file.read_config(file), {})
    config = runs[0].settings.config
    assert (list(config.class_order), config.seed, config.steps) == (names, 10, None)
    assert [run.name for run in runs] == ["lr=0.01", "lr=0.001"]
    (file := tmp_path / "a.json").write_text(json.dumps({"class_order": ["🐈"]}, indent="\t"))
    assert sweep_file.read_config(file) == {"class_order": ["🐈"]}
