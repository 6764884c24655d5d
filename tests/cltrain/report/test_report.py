import copy
import csv
import html.parser
import json
import shutil

import numpy as np
import pytest
import scipy.stats

import cltrain
from cltrain.cli import main
from cltrain.errors import InputError
from cltrain.report import classes, comparing, tables

NAMES = ["=1+1", "<script>alert(1)</script>", r"\input{x} 50% $a_b$", "a|b & c", "猫", "-"]
RUN_NAME = r"=<b>$\frac{$_|"


@pytest.fixture(scope="module")
def outcomes():
    random = np.random.default_rng(0)
    inputs, labels = random.normal(size=(90, 6)), np.arange(90) % 6
    inputs[np.arange(90), labels] += 2
    parts = inputs[:60], labels[:60], inputs[60:], labels[60:], NAMES
    data = dict(zip(["x_train", "y_train", "x_test", "y_test", "class_names"], parts, strict=True))
    options = {"dataset": data, "tasks": 3, "batch_size": 5, "analyze": True}
    return {
        f"{method}/seed-{seed}": cltrain.run(method=method, seed=seed, **options)
        for method in ("er", "finetune")
        for seed in range(3)
    }


@pytest.fixture
def folder(tmp_path, outcomes):
    for name, outcome in outcomes.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "results.json").write_text(json.dumps(outcome))
    return tmp_path


def edit(file, change):
    contents = json.loads(file.read_bytes())
    change(contents)
    file.write_text(json.dumps(contents))


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_all_that_it_shows_and_names_stay_text(folder):
    for file in folder.glob("er/*/results.json"):
        edit(file, lambda own: own["config"].update(method=RUN_NAME))
    assert main(["report", str(folder)]) == 0
    out, page = folder / "report", Page(folder / "report" / "index.html")
    assert all(address.startswith("data:") for address in page.addresses)
    assert not page.tags & {"script", "b"}
    assert all(name in page.text for name in [*NAMES, RUN_NAME])
    for stem in ("methods", "accuracy", "matrix-class-il", "decomposition", "alignment"):
        assert (out / f"{stem}.png").read_bytes().startswith(b"\x89PNG")
        assert (out / f"{stem}.pdf").read_bytes().startswith(b"%PDF")
    texts = {file.name: file.read_text("utf-8-sig") for file in out.glob("*.[cmt][sde]*")}
    assert "1,\"'=1+1, <script>" in texts["tasks.csv"]
    assert f"\n'{RUN_NAME},3," in texts["methods.csv"]
    assert r"\textbackslash{}input\{x\} 50\% \$a\_b\$, a\textbar{}b \& c" in texts["tasks.tex"]
    assert r"\<script\>" in texts["tasks.md"]
    assert r"a\|b" in texts["tasks.md"]


def test_the_figures_are_those_of_the_results(folder, outcomes):
    built = tables.build(
        comparing.gather([folder, folder / "er"], str(folder / "finetune"))[0].groups
    )
    base, er = csv.DictReader(
        built["methods"].files()["methods.csv"].decode("utf-8-sig").splitlines()
    )
    finals = np.reshape([own["summary"]["class_il"] for own in outcomes.values()], (2, 3))
    low, high = scipy.stats.ttest_rel(*finals).confidence_interval()
    assert (base["Setting"], er["Setting"]) == ("finetune", "er")
    keys = "Class-IL", "Class-IL sd", "Δ Class-IL", "Δ Class-IL 95% half-width"
    expected = finals[0].mean(), finals[0].std(ddof=1), (low + high) / 2, (high - low) / 2
    assert [float(er[key]) for key in keys] == pytest.approx(expected)
    igg = np.mean([own["analysis"]["igg"] for own in outcomes.values()][:3])
    assert built["decomposition"].rows[1][1].mean == pytest.approx(igg)


def test_settings_are_named_by_what_sets_them_apart_and_failed_runs_are_listed(folder):
    edit(folder / "er/seed-0/results.json", lambda own: own["config"].update(lr=0.5))
    edit(folder / "er/seed-1/results.json", lambda own: own.update(status="diverged", error="NaN"))
    shutil.copytree(folder / "finetune", folder / "other model")
    (found,) = comparing.gather([folder], None)
    names = [
        "er, lr 0.5",
        "er",
        *(f"finetune in {folder / n}" for n in ("finetune", "other model")),
    ]
    assert [group.name for group in found.groups] == names
    assert found.left_out == [(folder / "er/seed-1/results.json", "NaN")]


def test_one_task_is_undefined_and_an_earlier_report_alone_is_replaced(tmp_path, arrays):
    cltrain.run(dataset=arrays, tasks=1, epochs=1, analyze=True, out=tmp_path)
    assert main(["report", str(tmp_path)]) == main(["report", str(tmp_path / "results.json")]) == 0
    assert (tmp_path / "report/metrics-class-il.md").read_text().count("undefined") == 6
    (tmp_path / "methods.tex").write_text("mine")
    edit(tmp_path / "results.json", lambda own: own.pop("analysis"))
    assert main(["report", str(tmp_path)]) == 0
    assert not list(tmp_path.glob("report/decomposition.*"))
    assert main(["report", str(tmp_path), "--out", str(tmp_path)]) == 2
    assert (tmp_path / "methods.tex").read_text() == "mine"


def test_results_without_the_optional_keys_still_compare(folder):
    def strip(own):
        for key in (
            "analysis",
            "metrics",
            "accuracy_before",
            "accuracy_untrained",
            "terms",
            "checksums",
        ):
            del own[key]
        for key in ("scenario", "schedule", "heads", "natural_options"):
            del own["config"][key]

    edit(folder / "er/seed-0/results.json", strip)
    groups = comparing.gather([folder], None)[0].groups
    assert [len(group.by_seed) for group in groups] == [3, 3]
    assert str(tables.build(groups)["metrics-class-il"].rows[0][4]) == "undefined"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own.update(format=2), "newer format 2: upgrade"),
        (lambda own: own.pop("format"), "no format number"),
        (lambda own: own.pop("accuracy"), '"accuracy" is missing or malformed'),
        (lambda own: own["accuracy"]["task_il"][1].pop(), '"accuracy" is missing'),
        (lambda own: own["accuracy"]["class_il"][0].__setitem__(0, float("nan")), '"accuracy"'),
        (lambda own: own["analysis"].pop("per_task"), '"analysis"'),
        (lambda own: own["config"].update(seed="0"), '"config"'),
        (lambda own: own.update(scored_on="validation"), "samples scored, validation and test"),
        (lambda own: own["classes"].reverse(), "differ in their tasks' classes"),
        (lambda own: own["checksums"].update(test="0"), "differ in their data sets' checksums"),
        (lambda own: own.pop("checksums") and own["config"].update(dataset="x"), "their data set"),
        (lambda own: own["config"].update(seed=1), "has the options and the seed of"),
    ],
)
def test_a_damaged_newer_or_different_run_is_named(folder, capsys, change, message):
    edit(file := folder / "finetune/seed-2/results.json", change)
    assert main(["report", str(folder)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(file) in line
    assert message in line
    assert not (folder / "report").exists()


def test_no_value_of_any_key_gives_a_traceback(folder, outcomes):
    file, whole = folder / "er/seed-0/results.json", outcomes["er/seed-0"]
    paths = [(whole, key) for key in whole] + [(whole["config"], key) for key in whole["config"]]
    refused = 0
    for (holder, key), value in (
        (path, value) for path in paths for value in (None, 7, "x", [[1]], {"a": 1})
    ):
        changed = copy.deepcopy(whole)
        (changed if holder is whole else changed["config"])[key] = value
        file.write_text(json.dumps(changed))
        try:
            tables.build(comparing.gather([folder / "er"], None)[0].groups)
        except cltrain.InputError:
            refused += 1
    assert 0 < refused < 5 * len(paths)


def test_a_cut_file_and_an_empty_folder_are_named(folder, capsys):
    file = folder / "er/seed-0/results.json"
    file.write_bytes(file.read_bytes()[:100])
    (folder / "empty").mkdir()
    causes = {
        "er": f"{file} is damaged",
        "empty": "holds no results.json",
        "absent": "does not exist",
    }
    for name, message in causes.items():
        assert main(["report", str(folder / name)]) == 2
        assert message in capsys.readouterr().err


def test_each_class_has_its_accuracy_and_its_row_of_the_confusion_matrix(folder):
    counts = [[0, 0, 3], [0, 1, 1], [1, 1, 2], [2, 0, 5], [4, 4, 1], [5, 5, 1]]
    for file in folder.glob("*/*/results.json"):
        edit(file, lambda outcome: outcome.update(confusion=counts))
    assert main(["report", str(folder)]) == 0
    with (folder / "report" / "classes.csv").open(encoding="utf-8-sig") as table:
        rows = list(csv.reader(table))[1:]
    assert [row[0].lstrip("'") for row in rows] == NAMES
    assert [row[1] for row in rows[:4]] == ["75.0", "100.0", "0.0", ""]
    assert (folder / "report" / "confusion.png").read_bytes().startswith(b"\x89PNG")
    group = comparing.gather([folder], None)[0].groups[0]
    names, matrix = classes.confusion(group, most=2)
    assert (names, matrix.tolist()) == ([NAMES[0], NAMES[2]], [[75, 0], [100, 0]])


def test_tasks_of_unequal_size_also_show_the_share_of_right_answers(folder):
    accuracy = {kind: [[80], [80, 50], [80, 50, 20]] for kind in ("class_il", "task_il")}
    for file in folder.glob("*/*/results.json"):
        edit(file, lambda outcome: outcome.update(accuracy=accuracy, test_samples=[80, 10, 10]))
    table = tables.build(comparing.gather([folder], None)[0].groups)["methods"]
    cells = dict(zip(table.head, table.rows[0], strict=True))
    assert cells["Right answers"].mean == pytest.approx(71)
    assert cells["Average incremental"].mean == pytest.approx((80 + 6900 / 90 + 71) / 3)


def loop_run(folder, method, seed, drop, tasks=("a", "b")):
    """As `Continual(out=...)` writes it. The first task's scores get worse by `drop`."""
    first = {"loss": 1.0, RUN_NAME: 90.0}
    scores = [[first], [{"loss": 1.0 + drop, RUN_NAME: 90.0 - 10 * drop}, first]][: len(tasks)]
    config = {"method": method, "seed": seed, "method_options": {}}
    (folder := folder / method / f"seed-{seed}").mkdir(parents=True)
    contents = {"format": 1, "config": config, "tasks": tasks, "scores": scores}
    (folder / "scores.json").write_text(json.dumps(contents))
    return folder / "scores.json"


def test_the_scores_of_other_loops_are_compared_by_their_own_metrics(tmp_path, capsys):
    for seed in range(2):
        loop_run(tmp_path, "finetune", seed, 2 + seed)
        loop_run(tmp_path, "replay", seed, seed)
    loop_run(tmp_path, "replay", 2, 0, tasks=["a"])
    assert main(["report", str(tmp_path)]) == 0
    assert "only 1 of the tasks" in capsys.readouterr().out
    assert (tmp_path / "report" / "table.md").read_text().splitlines()[2:] == [
        "| finetune | 2.250 ± 0.354 | 2.500 ± 0.707 | 77.5 ± 3.5 | 25.0 ± 7.1 |",
        "| replay | **1.250 ± 0.354** | **0.500 ± 0.707** | **87.5 ± 3.5** | **5.0 ± 7.1** |",
    ]
    page = Page(tmp_path / "report" / "index.html")
    assert RUN_NAME in page.text
    assert "b" not in page.tags
    assert "-1.000 [-1.000, -1.000]" in page.text


def test_loops_on_other_data_get_columns_of_their_own(folder):
    loop_run(folder, "ewc", 0, 1)
    file = loop_run(folder, "replay", 0, 1, tasks=["a", "c"])
    edit(file, lambda stored: stored["scores"][1].__setitem__(0, None))
    names = [part.name for part in comparing.gather([folder], None)]
    assert names[1:] == ["2 tasks, sequence 1", "2 tasks, sequence 2"]
    assert main(["report", str(file)]) == 0
    assert "undefined" in (file.parent / "report" / "table.md").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer format"),
        ({"scores": [[{"loss": "1"}], [None, None]]}, "damaged"),
        ({"tasks": ["a"]}, "damaged"),
        ({"config": []}, "damaged"),
    ],
)
def test_damaged_scores_are_named(tmp_path, change, message):
    edit(loop_run(tmp_path, "ewc", 0, 1), lambda stored: stored.update(change))
    with pytest.raises(InputError, match=rf"scores\.json.*{message}"):
        comparing.gather([tmp_path], None)
