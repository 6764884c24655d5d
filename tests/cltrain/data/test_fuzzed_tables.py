"""Whatever a table or a list holds, reading it gives a result or an `InputError`."""

import contextlib
import json
import os
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cltrain
from cltrain import models
from cltrain.data.continuing import stages
from cltrain.data.read import sources
from cltrain.data.read.texts import files
from cltrain.data.read.texts.tables import Columns
from cltrain.options.run import Config
from tests.cltrain.experiments import patterns, save_image

EXAMPLES = int(os.environ.get("CLKERNELS_FUZZ_EXAMPLES", "60"))
fuzzing = settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=5000)

HEADINGS = "text", "path", "label", "labels", "task", "split", "is_valid", "a", "b", "intent", ""
ODD = [
    *(
        "",
        " ",
        '"',
        '""',
        "'",
        ",",
        ";",
        "\t",
        "|",
        "\n",
        "\r",
        "\0",
        "\ufeff",
        "\u2028",
        "#",
        "# ",
    ),
    *("nan", "#N/A", "1", "0", "1.0", "-1", "²", "٣", "1e999", "9" * 5000, "1E+5", "A", "a.", "é"),
    *("train", "test", "val", "0.png", "no.png", "~nobody/0.png", "../", "x" * 300 + ".png", "\\"),
    *("{", "}", "[", "]", ":", "null", *HEADINGS),
]
odd = st.sampled_from(ODD)
values = st.recursive(
    odd | st.none() | st.booleans() | st.integers() | st.floats() | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(odd, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def tables(draw, sample, cells=odd):
    """A sound table with some further columns, in which some cells are then replaced."""
    header = [sample, "label", *draw(st.lists(st.sampled_from(HEADINGS), max_size=3))]
    usual = {
        "label": "ab",
        "task": "1122",
        "split": ["train", "train", "test"],
        "a": "10",
        "b": "01",
    }
    rows = [header] + [
        [f"{n}.png" if sample == "path" else "my " * n + "card"]
        + [(own := usual.get(heading, "0001"))[n % len(own)] for heading in header[1:]]
        for n in range(draw(st.integers(0, 6)))
    ]
    for row, place, cell in draw(st.lists(st.tuples(*[st.integers(0, 6)] * 2, cells), max_size=4)):
        rows[row % len(rows)][place % len(header)] = cell
    return rows


@st.composite
def saved(draw, text):
    """The text's bytes, with some damage."""
    for place, length, piece in draw(
        st.lists(st.tuples(st.integers(0, 200), st.integers(0, 5), odd), max_size=2)
    ):
        text = text[:place] + piece + text[place + length :]
    data = text.encode(draw(st.sampled_from(["utf-8", "utf-16", "cp1252"])), "replace")
    return data + draw(st.just(b"") | st.binary(max_size=3))


def separated(sample, skipped=0):
    def joined(rows, separator):
        return "\n".join(map(separator.join, rows[skipped:]))

    return st.builds(joined, tables(sample), st.sampled_from(",;\t| ")).flatmap(saved)


def as_objects(rows):
    return [dict(zip(map(str, rows[0]), row, strict=True)) for row in rows[1:]]


JSON_LINES = tables("text", values).map(lambda rows: "\n".join(map(json.dumps, as_objects(rows))))
FILES = {
    "texts.csv": separated("text"),
    "texts.jsonl": JSON_LINES.flatmap(saved),
    "manifest.csv": separated("path"),
    "list.txt": separated("path", skipped=1),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzzed")
    for number, image in enumerate(patterns()["x_train"][:6]):
        save_image(root / f"{number}.png", image)
    return root


@pytest.fixture(scope="module")
def needs(encoder):
    return models.needs(Config(model=encoder), None)


@contextlib.contextmanager
def refusing():
    with contextlib.suppress(cltrain.InputError), warnings.catch_warnings():
        warnings.simplefilter("ignore", cltrain.Notice)
        yield


def check(config, data, needs):
    """What is read must be fit to be cut into tasks."""
    assert sources.kind_of(config, data) in ("texts", "vectors", None)
    with refusing():
        dataset = sources.load(config, data, needs=needs)
        assert (
            0 <= dataset.train.labels.min() <= dataset.train.labels.max() < len(dataset.class_names)
        )
        assert all(dataset.class_names)
        first = stages.first(dataset, config, tasks_given=False)
        assert stages.load([first], dataset, config, dataset.train.labels.device, 0)[1]


@pytest.mark.parametrize("name", FILES)
@fuzzing
@given(data=st.data(), label_column=st.sampled_from([None, None, None, "a", "label", "text"]))
def test_any_file_is_read_or_refused(name, folder, needs, data, label_column):
    (file := folder / name).write_bytes(data.draw(FILES[name]))
    config = Config(dataset=str(file), label_column=label_column)
    check(config, None, needs if name.startswith("texts") else None)
    with refusing():
        assert all(
            isinstance(text, str)
            for text in files.unlabelled(file, Columns(), whole_files=False).values()
        )


@fuzzing
@given(rows=tables("text", values), form=st.integers(0, 3))
def test_any_texts_from_python_are_read_or_refused(needs, rows, form):
    columns = [[row[place] for row in rows[1:]] for place in (0, 1)]
    forms = as_objects(rows), columns, rows[1:], dict(zip(map(str, rows[0]), columns, strict=False))
    check(Config(), forms[form], needs)
