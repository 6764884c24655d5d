import csv
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cltrain.cli import main
from cltrain.options import sweep_file
from cltrain.report import comparing, figures, tables
from cltrain.sweep import study, sweeper
from cltrain.sweep.job import Ending

EXAMPLE = Path(__file__).parents[3] / "python" / "examples" / "tuned_table.yaml"
FILE = """\
dataset: data.npz
tasks: 2
epochs: 1
seeds: [0, 1]
sweep:
  method: [er, der]
  class-seed: [1, 2]
tune:
  lr: [0.00001, 0.1, 1e30]
  method.alpha: [0.2]
names: {er: ER}
"""
RUN = ["run", "--config", "tuned.yaml", "--out", "out"]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **arrays)
    Path("tuned.yaml").write_text(FILE)


def stored(pattern):
    return [json.loads(file.read_bytes()) for file in sorted(Path("out").glob(pattern))]


def planned(text, **flags):
    Path("other.yaml").write_text(text)
    return study.plan(sweep_file.read_config(Path("other.yaml")), flags)


def test_the_best_on_validation_is_tested_with_fresh_seeds_and_the_report_says_so(capsys):
    assert main(RUN) == 0
    trials, tests = stored("tuning/*/*/*/results.json"), stored("*/seed-*/results.json")
    assert (len(trials), len(tests)) == (12, 8)
    assert {(run["scored_on"], run["config"]["seed"]) for run in trials} == {("validation", 1000)}
    assert {(run["scored_on"], run["config"]["lr"]) for run in tests} == {("test", 0.1)}
    assert {sum(run["train_samples"]) for run in trials} == {216}
    assert {sum(run["train_samples"]) for run in tests} == {240}

    found = comparing.gather([Path("out")], None)
    assert [len(group.by_seed) for group in found[0].groups] == [4, 4]
    assert tables.tuning_caution(found) is None
    text = tables.tuning(found).files()["tuning.csv"].decode("utf-8-sig")
    rows = [row for row in csv.DictReader(text.splitlines()) if row["Setting"] == "method=er"]
    outcomes = [(row["Candidate"], row["Outcome"]) for row in rows]
    assert outcomes == [("lr=1e-05", ""), ("lr=0.1", "chosen"), ("lr=1e30", "diverged")]
    winners = stored("tuning/method=er*/lr=0.1/*/results.json")
    mean = statistics.fmean(run["summary"]["class_il"] for run in winners)
    assert float(rows[1]["Validation score"]) == pytest.approx(mean)

    capsys.readouterr()
    Path("tuned.yaml").write_text(FILE.replace("ER", "Replay"))
    assert main(RUN) == 0
    assert capsys.readouterr().err.count("done already") == 20
    assert comparing.table_options(comparing.gather([Path("out")], None))[1] == {"er": "Replay"}

    # Once the test set has been seen, another winner does not replace the first unasked.
    Path("tuned.yaml").write_text(FILE.replace("0.1, ", ""))
    assert main(RUN) == 2
    assert "holds results for lr 0.1, not 1e-05" in capsys.readouterr().err
    assert stored("*/seed-*/results.json") == tests


def test_the_test_set_has_no_part_in_the_choice(arrays):
    notes = []
    for shift in (0, 1):
        np.savez("data.npz", **arrays | {"y_test": np.roll(arrays["y_test"], shift)})
        assert (
            main([*RUN, "--overwrite", "--method", "er", "--class-seed", "1", "--seed", "0"]) == 0
        )
        notes.append(stored("seed-0/sweep-note.json")[0]["choice"])
    assert notes[0] == notes[1]


def test_a_setting_whose_candidates_all_diverge_is_not_tested(capsys):
    Path("tuned.yaml").write_text("dataset: data.npz\nepochs: 1\ntune: {lr: [1e30]}")
    assert main(RUN) == 1
    assert "derpp is not tested" in capsys.readouterr().err
    assert not stored("seed-*/results.json")


def test_hyperparameters_that_were_compared_on_the_test_set_get_a_warning():
    Path("tuned.yaml").write_text("dataset: data.npz\nepochs: 1\nsweep: {lr: [0.1, 0.2]}")
    assert main(RUN) == main([*RUN, "--validation", "0.2", "--out", "held"]) == 0
    assert "derpp were scored on the test set" in tables.tuning_caution(
        comparing.gather([Path("out")], None)
    )
    assert tables.tuning_caution(comparing.gather([Path("held")], None)) is None


def test_a_grid_is_for_the_methods_that_it_names_and_a_flag_wins():
    text = "sweep: {method: [er, der, ewc]}\ntune:\n- {method: [er, der], lr: [1, 2]}\n"
    text += "- {method: der, method.alpha: [3]}"
    found = {search.name: list(search.candidates) for search in planned(text).searches}
    assert found == {
        "method=er": ["lr=1", "lr=2"],
        "method=der": ["lr=1", "lr=2", "method.alpha=3"],
    }
    assert [list(s.candidates) for s in planned(text, lr="5").searches] == [["method.alpha=3"]]
    assert planned(text, method="ewc").searches == []


def test_the_choice_is_the_first_best_mean_among_whole_candidates():
    plan = planned("tune: {lr: [1, 2, 3]}\ntune.seeds: [7, 8]")
    (search,) = plan.searches
    folders = [run.folder for trials in search.trials.values() for run in trials]

    @settings(derandomize=True, max_examples=100, deadline=None)
    @given(st.lists(st.none() | st.integers(0, 3), min_size=6, max_size=6))
    def check(scores):
        ended = (
            Ending("diverged") if s is None else Ending("finished", {"class_il": s}) for s in scores
        )
        choice = sweeper.choose(search, dict(zip(folders, ended, strict=True)), plan.tune)
        sums = [-1 if None in scores[n : n + 2] else sum(scores[n : n + 2]) for n in (0, 2, 4)]
        expected = f"lr={sums.index(max(sums)) + 1}" if max(sums) >= 0 else None
        assert (choice and choice.chosen) == expected

    check()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tune: {dataset: [a, b]}", "dataset cannot be tuned"),
        ("tune: {lr: [1], seeds: [1]}", "give tune.seeds beside tune"),
        ("tune: {lr: [1]}\nseeds: [1000]", "the seed 1000 both tunes and tests"),
        ("tune: {lr: [1]}\nvalidation: 0.1", "ends on the test set"),
        ("tune: {lr: [1]}\ntune.validation: 0", "must be positive"),
        ("tune: {lr: [1]}\ntune.validation: 1", "must be below 1"),
        ("tune: {lr: [1]}\nsweep: {lr: [2]}", "lr is both swept and tuned"),
        ("tune: {lr: [1, -1]}", "at lr=-1: --lr must be positive"),
        ("tune: {method.alhpa: [1]}", "no setting that it is for takes that"),
        ("tune: {method: ewc, lr: [1]}", "no setting that it is for takes that"),
        ("tune: {method: [er, der]}", "tune needs options"),
        ("tune: lr", "lines of the form"),
        ("tune.seeds: [1]", "no effect without a tune grid"),
        (f"tune: {{lr: {list(range(1, 200))}, epochs: {list(range(1, 99))}}}", "over 10000 runs"),
        ("names: [a]", "names must hold lines"),
        ("table.columns: bufer-size", "Did you mean 'buffer_size'"),
        ("table.metrics: speed", "unknown value of --table.metrics"),
        ("jobs: 2", "no effect on one run"),
    ],
)
def test_a_bad_study_is_named_before_any_run(capsys, text, message):
    Path("tuned.yaml").write_text(text)
    assert main(RUN) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")
def test_one_short_file_and_two_commands_give_a_tuned_and_compiled_table(monkeypatch):
    monkeypatch.setattr(figures, "_saved", lambda _: (b"", b""))  # Drawing is slow.
    assert len(EXAMPLE.read_text().splitlines()) <= 20
    small = "--train-per-class 10 --test-per-class 5 --tasks 2 --class-seed 1 --seed 0"
    assert main(["run", "--config", str(EXAMPLE), *small.split()]) == 0
    assert main(["report", "runs/tuned_table", "--pdf"]) == 0
    report = Path("runs/tuned_table/report")
    assert (report / "table.pdf").read_bytes().startswith(b"%PDF")
    latex = (report / "table.tex").read_text()
    assert [line.split(" & ")[0] for line in latex.splitlines()[5:8]] == ["ER", "DER", "DER++"]
    assert r"\multicolumn{4}{c}{Fashion-MNIST sample, buffer\_size 200}" in latex
    assert "What tuning chose" in (report / "index.html").read_text("utf-8")
