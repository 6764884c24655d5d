import json
from pathlib import Path

import numpy as np
import pytest

from cltrain import runner
from cltrain.cli import main
from cltrain.options import sweep_file
from cltrain.sweep import study

CONFIG = """\
method: der
method.alpha: 0.2
tasks: 3
epochs: 1
seeds: [0, 1]
sweep:
  - lr: [0.03, 1e-2]
  - buffer-size: [500, 20]
"""


@pytest.fixture
def command(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **arrays)
    Path("grid.yaml").write_text(CONFIG)
    return lambda *flags: main(["run", "--dataset", "data.npz", *flags])


def stored():
    return {str(f.parent): json.loads(f.read_bytes()) for f in sorted(Path().rglob("results.json"))}


def test_a_sweep_runs_each_setting_once_and_goes_on_where_it_stopped(command, monkeypatch, capsys):
    assert command("--config", "grid.yaml") == 0
    first = stored()
    points = "buffer_size=20", "lr=0.03", "lr=1e-2"
    assert list(first) == [f"runs/grid/{point}/seed-{seed}" for point in points for seed in (0, 1)]
    config = first["runs/grid/lr=1e-2/seed-1"]["config"]
    assert (config["lr"], config["seed"], config["method_options"]) == (0.01, 1, {"alpha": 0.2})
    assert "±" in capsys.readouterr().out

    unfinished = first["runs/grid/lr=0.03/seed-1"] | {"status": "unfinished"}
    Path("runs/grid/lr=0.03/seed-1/results.json").write_text(json.dumps(unfinished))
    execute, ran = runner.execute, []
    monkeypatch.setattr(runner, "execute", lambda *a, **k: ran.append(a[0].out) or execute(*a, **k))
    assert command("--config", "grid.yaml") == 0
    assert ran == [Path("runs/grid/lr=0.03/seed-1")]
    assert [own["accuracy"] for own in stored().values()] == [
        own["accuracy"] for own in first.values()
    ]

    assert command("--config", "grid.yaml", "--epochs", "2") == 2
    assert "holds results for epochs 1, not 2" in capsys.readouterr().err
    assert len(ran) == 1
    assert command("--config", "grid.yaml", "--overwrite", "--dataset", "typo.npz") == 2
    assert list(stored()) == list(first)


def test_seeds_repeat_single_runs_and_a_divergence_does_not_stop_the_others(command, capsys):
    assert command("--seeds", "3,4", "--epochs", "1", "--out", "many") == 0
    assert command("--seed", "4", "--epochs", "1", "--out", "one") == 0
    assert stored()["many/seed-4"]["accuracy"] == stored()["one"]["accuracy"]
    Path("wild.yaml").write_text("epochs: 1\nsweep: {lr: [1e30, 0.1]}")
    assert command("--config", "wild.yaml") == 1
    assert stored()["runs/wild/lr=0.1/seed-0"]["status"] == "finished"
    assert "1 diverged" in capsys.readouterr().out


def test_the_config_of_a_result_is_a_config_file_and_a_flag_wins(command):
    assert command("--add", "cpr", "--cpr.beta", "0.3", "--epochs", "1", "--out", "first") == 0
    Path("again.json").write_text(json.dumps(stored()["first"]["config"]))
    assert command("--config", "again.json", "--out", "second") == 0
    assert stored()["second"]["accuracy"] == stored()["first"]["accuracy"]
    planned = study.plan_runs(sweep_file.read_config(Path("grid.yaml")), {"lr": "0.5", "seed": "7"})
    assert [(run.settings.config.lr, run.settings.config.seed) for run in planned] == [(0.5, 7)] * 2


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        ("# A title\n" + CONFIG.replace("tasks", "Tasks").replace("epochs", "--epochs")).encode(),
        CONFIG.replace("[0, 1]", "0,1").replace("buffer-size", "buffer_size").encode(),
        CONFIG.replace("method.alpha: 0.2", "method_options:\n  alpha: 0.2").encode(),
    ],
)
def test_a_config_as_people_save_it(tmp_path, saved):
    plans = []
    for contents in (CONFIG.encode(), saved):
        (tmp_path / "grid.yaml").write_bytes(contents)
        plans.append(study.plan_runs(sweep_file.read_config(tmp_path / "grid.yaml"), {}))
    assert plans[0] == plans[1]


def test_a_value_cannot_lead_out_of_the_folder():
    planned = study.plan_runs({"sweep": [{"dataset": ["../a.npz", "..\\A.npz"]}]}, {})
    assert [run.folder.parts[0] for run in planned] == ["dataset=.._a.npz", "dataset=.._A.npz-2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = 0.1", "lines of the form `option: value`"),
        ("", "lines of the form"),
        ("lr: [0.1", "bad.yaml: while parsing"),
        ("lr: 0.1\nLR: 0.2", "LR is given twice, again in line 2"),
        ("lr: [0.1, 0.2]", "--lr must be a finite number"),
        ("lr:", "--lr must be a finite number"),
        ("epoch: 3", "Did you mean 'epochs'"),
        ("method: {alpha: 1}", "`method.name: value`"),
        ("sweep: {lr: [0.1, -1]}", "at lr=-1: --lr must be positive"),
        ("sweep: {lr: []}", "no values for lr"),
        ("sweep: {seed: [1]}", "seeds go beside it"),
        ("seeds: [1]\nseed: 2", "not both"),
        ("lr: !!python/name:os.getcwd", "could not determine a constructor"),
        (f"seeds: {list(range(101))}\nsweep: {{epochs: {list(range(100))}}}", "10100 runs"),
    ],
)
def test_a_bad_config_is_named_before_any_run(command, capsys, text, message):
    Path("bad.yaml").write_text(text)
    assert command("--config", "bad.yaml") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "bad.yaml" in line
    assert not Path("runs").exists()
