"""A sweep file's published figures, and the report's table of them."""

import csv
import json
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.accuracy import published as recording
from cltrain.cli import main
from cltrain.options.published import Published, line_from
from cltrain.report import comparing, published
from cltrain.store import notes

SWEEP = """
tasks: 2
epochs: 1
seeds: [0, 1, 2]
sweep: {method: [er, finetune]}
names: {er: ER}
"""
LINES = """
published:
  - {method: er, epochs: [1, 2], class-il: 41.5 ± 0.4, task-il: 90, source: "=<b>A & B</b>"}
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs the sweep with further lines and flags, and returns its exit code."""
    monkeypatch.chdir(tmp_path)
    y = np.arange(200) % 4
    x = np.float32(2 * np.eye(4, 8)[y] + np.random.default_rng(0).normal(size=(200, 8)))
    np.savez("data.npz", x_train=x[:120], y_train=y[:120], x_test=x[120:], y_test=y[120:])

    def run(lines, *flags):
        (tmp_path / "s.yaml").write_text(SWEEP + lines, "utf-8")
        return main(["run", "--config", "s.yaml", "--dataset", "data.npz", *flags])

    return run


def test_the_report_and_the_script_give_the_difference_in_units_of_the_spread(
    sweep, tmp_path, monkeypatch
):
    assert sweep("") == 0
    (tmp_path / "s.yaml").write_text(SWEEP + LINES, "utf-8")  # Finished runs get them too.
    monkeypatch.setattr("bench.rows.RESULTS", tmp_path / "results")
    assert recording.main(["s.yaml", "--dataset", "data.npz"]) == 0
    files = tmp_path.glob("runs/s/method=er/*/results.json")
    ours = [json.loads(file.read_bytes())["summary"]["class_il"] for file in files]
    difference = statistics.fmean(ours) - 41.5
    in_spreads = pytest.approx(difference / statistics.stdev(ours), abs=0.05)

    def rows(file):
        return list(csv.DictReader((tmp_path / file).read_text("utf-8-sig").splitlines()))

    first, second = rows("runs/s/report/published.csv")
    assert (first["Setting"], first["Figure"], first["Runs"]) == ("ER", "class-il", "3")
    assert float(first["Difference"]) == pytest.approx(difference, abs=0.005)
    assert float(first["In spreads"]) == in_spreads
    assert (float(second["Published"]), second["Source"]) == (90, "'=<b>A & B</b>")
    page = (tmp_path / "runs/s/report/index.html").read_text("utf-8")
    assert "41.50 ± 0.40" in page
    assert "=&lt;b&gt;A &amp; B" in page
    er, finetune = rows("results/published.csv")
    assert (er["setting"], float(er["in_spreads"]), er["new_runs"]) == (
        "method=er",
        in_spreads,
        "0",
    )
    assert (finetune["published"], "[" in finetune["gain"]) == ("", True)


def test_one_run_has_no_spread_and_validation_scores_are_not_compared(sweep, tmp_path):
    for out, flags in {"test": [], "held": ["--validation", "0.2"]}.items():
        assert sweep(LINES, "--seeds", "0", "--method", "er", "--out", out, *flags) == 0
    assert published.table(comparing.gather([tmp_path / "held"], None), {}) is None
    (part,) = comparing.gather([tmp_path / "test"], None)
    assert [gap.in_spreads for gap in published.gaps(part.groups[0])] == [None, None]


def test_a_flag_may_leave_out_the_setting_of_a_line_and_an_older_note_opens(sweep, tmp_path):
    assert sweep(LINES, "--seeds", "0", "--method", "finetune") == 0
    (file,) = tmp_path.rglob("sweep-note.json")
    stored, note = json.loads(file.read_bytes()), notes.read(file.parent)
    assert stored.pop("published") == []
    file.write_text(json.dumps(stored))
    assert notes.read(file.parent) == note


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{method: er, class-il: 20}", "needs a source"),
        ("{method: er, source: A}", "needs one of class-il"),
        ("{class-il: about 20, source: A}", "must read as 19.8 ± 0.4, not 'about 20'"),
        ("{method: err, class-il: 20, source: A}", "a line for method=err, but no setting"),
        ("20", "must hold lines"),
    ],
)
def test_a_bad_line_is_refused_before_any_run(sweep, tmp_path, capsys, line, message):
    assert sweep(f"published: {line}") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@given(st.integers(-999, 9999), st.integers(0, 999), st.sampled_from(["±", " ± ", "+-", " +/- "]))
def test_a_figure_is_read_as_it_is_printed(mean, spread, sign):
    line = line_from({"forgetting": f"{mean / 100}{sign}{spread / 100}", "source": "A", "lr": "1"})
    assert line == ({"lr": "1"}, [Published("forgetting", "A", mean / 100, spread / 100)])
