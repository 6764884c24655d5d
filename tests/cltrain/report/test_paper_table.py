import copy
import csv
import json
import re
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cltrain
from cltrain.cli import main
from cltrain.options import sweep_file
from cltrain.options.sweep_file import Layout
from cltrain.report import comparing, figures, paper, tables
from cltrain.report import paper as pdf
from cltrain.store.results import Estimate
from cltrain.sweep import study
from tests.cltrain.experiments import patterns

PAPERS = Path(__file__).parents[3] / "papers"
needs_latex = pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")


@pytest.fixture(scope="module")
def template():
    return cltrain.run(dataset=patterns(), method="er", tasks=3, epochs=1)


@pytest.fixture
def add(tmp_path, template):
    """Stores a run with a final accuracy and options of the test's choice."""

    def store(accuracy, *, changes=None, **options):
        outcome = copy.deepcopy(template) | (changes or {})
        outcome["config"] |= options
        outcome["accuracy"]["class_il"][-1] = [accuracy] * len(outcome["classes"])
        (folder := tmp_path / f"{len(list(tmp_path.iterdir())):03}").mkdir()
        (folder / "results.json").write_text(json.dumps(outcome))

    return store


def table_of(folder, names=None, **layout):
    return paper.build(comparing.gather([folder], None), Layout(**layout), names or {})


def cells(table):
    return {name: [f"{cell}{'*' * cell.is_best}" for cell in found] for name, found in table.rows}


def test_a_cell_is_the_mean_over_seeds_and_class_orders(tmp_path):
    y = np.arange(600) % 6
    x = np.float32(2 * np.eye(6, 12)[y] + np.random.default_rng(0).normal(size=(600, 12)))
    options = {"dataset": (x, y), "method": "er", "buffer_size": 30, "tasks": 3, "epochs": 2}
    orders = [{"class_seed": 1}, {"class_seed": 2}, {"class_order": list("543210")}]
    outcomes = [
        cltrain.run(out=tmp_path / f"{n}-{seed}", seed=seed, **order, **options)
        for n, order in enumerate(orders)
        for seed in (0, 1)
    ]
    assert main(["report", str(tmp_path)]) == 0
    finals = [outcome["summary"]["class_il"] for outcome in outcomes]
    text = (tmp_path / "report/table.csv").read_text("utf-8-sig")
    ((name, mean, spread, *_, seconds, _, memory, _),) = list(csv.reader(text.splitlines()))[1:]
    assert name == "er"
    assert [float(mean), float(spread)] == pytest.approx([np.mean(finals), np.std(finals, ddof=1)])
    assert float(seconds) == pytest.approx(np.mean([run["train_seconds"] for run in outcomes]))
    assert float(memory) * 2**20 == pytest.approx(outcomes[0]["state_bytes"])

    # A class keeps its row, whatever its number is in each order.
    right = {name: [] for name in "012345"}
    for run in outcomes:
        for label, name in enumerate(run["class_names"]):
            right[name].append(sum(5 * n for a, b, n in run["confusion"] if a == b == label))
    rows = tables.build(comparing.gather([tmp_path], None)[0].groups)["classes"].rows
    expected = {name: np.mean(values) for name, values in right.items()}
    assert {name: figure.mean for name, figure in rows} == pytest.approx(expected)


def test_memory_counts_the_buffer(arrays):
    small, large = (
        cltrain.run(dataset=arrays, method="er", epochs=1, buffer_size=size)["state_bytes"]
        for size in (10, 110)
    )
    assert large - small == 100 * (8 * 8 + 8)  # an image and an int64 label


def test_differences_are_paired_by_seed_and_order(tmp_path, add):
    for order, accuracy in ((1, 10), (2, 50)):
        add(accuracy, class_seed=order)
        add(accuracy + 2, class_seed=order, method="der")
    add(99, class_seed=3, method="der")
    er, der = comparing.gather([tmp_path], None)[0].groups
    assert tables.paired(der, er, "class_il")[:2] == (2, 0)
    assert "do not all have the same seeds and orders" in table_of(tmp_path).note


def test_data_sets_protocols_and_buffers_are_columns(tmp_path, add, template, monkeypatch):
    other = {"checksums": {"train": "1", "test": "2"}}
    uneven = {"classes": [list("0123"), ["4"], ["5"]]}
    for method, gain in (("er", 0), ("der", 5), ("joint", 50)):
        add(10 + gain, method=method, dataset="a", buffer_size=200)
        add(30 - gain / 5, method=method, dataset="a", buffer_size=500, lr=0.5)
        add(40, method=method, dataset="b", buffer_size=200, changes=other)
    add(7, dataset="a", buffer_size=200, changes=uneven)
    add(16, dataset="a", buffer_size=200, refresh="diagonal")
    names = {"DER": "Dark", "buffer-size=200": "small", "b": "B", "refresh diagonal": "refreshed"}
    table = table_of(tmp_path, names, metrics=("class-il",))
    assert [name for name, _ in table.columns] == [
        "a, 3 tasks, small",
        "a, 3 tasks, buffer_size 500",
        "B, small",
        "a, 3 tasks of 4+2x1, small",
    ]
    assert cells(table) == {
        "er": ["10.00", "30.00*", "40.00*", "7.00"],
        "Dark": ["15.00", "29.00", "40.00*", ""],
        "joint": ["60.00", "20.00", "40.00", ""],
        "er, refreshed": ["16.00*", "", "", ""],
    }
    files = table.files()
    assert b"| er | 10.00 | **30.00** |" in files["table.md"]
    assert rb"er & 10.00 & \textbf{30.00} &" in files["table.tex"]

    monkeypatch.setattr(figures, "_saved", lambda _: (b"", b""))  # Drawing is slow.
    report = tmp_path / "report"
    assert main(["report", str(tmp_path), "--name", "er=<i>", "--table.columns", "dataset,lr"]) == 0
    html = (report / "index.html").read_text("utf-8")
    assert "&lt;i&gt;" in html
    assert "<i>" not in html
    assert "b, lr 0.03" in html
    links = re.findall(r'href="(part-[^"]+)"', html)
    assert [(report / link).is_file() for link in links] == [True] * 3
    (report / "part-1" / "mine.txt").write_text("mine")
    assert main(["report", str(tmp_path / "000"), "--out", str(report)]) == 0
    assert list(report.glob("part-*/*")) == [report / "part-1" / "mine.txt"]


def test_the_least_time_is_the_best_and_older_results_have_no_memory(tmp_path, add):
    add(1, changes={"train_seconds": 3, "state_bytes": None})
    add(2, method="der", changes={"train_seconds": 4, "state_bytes": 2**21})
    found = cells(table_of(tmp_path, metrics=("time", "memory")))
    assert found == {"er": ["3.0*", "undefined"], "der": ["4.0", "2.0"]}


def test_a_damaged_note_is_named(tmp_path, add):
    add(1)
    (tmp_path / "000" / "sweep-note.json").write_text('{"choice": 3}')
    with pytest.raises(cltrain.InputError, match=r"sweep-note\.json is damaged"):
        comparing.gather([tmp_path], None)


@needs_latex
@settings(derandomize=True, max_examples=5, deadline=None)
@given(st.lists(st.text(string.printable + "é±"), min_size=8, max_size=8))
def test_the_latex_compiles_whatever_the_names_are(names):
    figure = [paper.Cell(Estimate(-1.5, 0.25), is_best=True), paper.Cell(None)]
    rows = [(name, figure) for name in [*names, r"\input{none}", "[1", "*", string.punctuation]]
    table = paper.PaperTable("", [(names[0], names[1:3])], rows, frozenset())
    assert pdf.compiled(table.latex()).startswith(b"%PDF")


@needs_latex
def test_a_letter_that_latex_lacks_is_named_and_nothing_is_written(tmp_path, add, capsys):
    add(1)
    assert main(["report", str(tmp_path), "--pdf", "--name", "er=猫"]) == 2
    assert "U+732B" in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize(
    ("name", "count", "columns"),
    [("refresh", 195, 1), ("pronc", 108, 2), ("koppa", 60, 2), ("stability", 54, 3)],
)
def test_a_papers_small_sweep_fills_the_rows_of_its_whole_one(tmp_path, name, count, columns):
    whole = study.plan(sweep_file.read_config(PAPERS / f"{name}.yaml"), {})
    assert len(whole.runs) == count
    assert (
        main(["run", "--config", str(PAPERS / f"{name}-small.yaml"), "--out", str(tmp_path)]) == 0
    )
    found = comparing.gather([tmp_path], None)
    table = paper.build(found, *comparing.table_options(found))
    rows = (
        whole.names[run.method] + ", with refresh" * (run.settings.config.refresh != "none")
        for run in whole.runs
    )
    assert [row for row, _ in table.rows] == list(dict.fromkeys(rows))
    assert len(table.columns) == columns
    assert all(cell.figure.mean is not None for _, row in table.rows for cell in row)
