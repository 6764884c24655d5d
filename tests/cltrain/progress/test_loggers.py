"""Weights & Biases and MLflow, on local files only."""

import json
import signal
import struct

import pytest

import cltrain
from cltrain.progress import loggers
from cltrain.training.trainer import Trainer

OPTIONS = {"method": "der", "tasks": 3, "epochs": 1, "lr": 0.05}


@pytest.fixture
def interrupted_once(monkeypatch, arrays, tmp_path):
    """Runs with Ctrl-C after the first task, resumes, and returns the results."""
    earlier, scored = signal.signal(signal.SIGINT, signal.default_int_handler), Trainer._score

    def run(**options):
        def interrupting(trainer, task):
            scored(trainer, task)
            monkeypatch.setattr(Trainer, "_score", scored)
            signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(Trainer, "_score", interrupting)
        with pytest.raises(KeyboardInterrupt):
            cltrain.run(dataset=arrays, out=tmp_path / "run", **OPTIONS, **options)
        return cltrain.run(dataset=arrays, out=tmp_path / "run", resume=True)

    yield run
    signal.signal(signal.SIGINT, earlier)


def accuracies(outcome):
    return [sum(row) / len(row) for row in outcome["accuracy"]["class_il"]]


def wandb_records(file):
    """The records of an offline run. Its file is a LevelDB log, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_the_options_and_the_accuracies_under_one_id(
    interrupted_once, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    try:
        outcome = interrupted_once(wandb="study")
    finally:
        wandb.teardown()
    files = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    records = [record for file in files for record in wandb_records(file)]
    begun = [record.run for record in records if record.HasField("run")]
    assert {(r.project, r.run_id) for r in begun} == {
        ("study", (tmp_path / "run/wandb.id").read_text())
    }
    assert {item.key: item.value_json for item in begun[0].config.update}["lr"] == "0.05"
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
    ]
    logged = sorted((row["step"], row["class_il"]) for row in rows if "class_il" in row)
    assert [value for _, value in logged] == pytest.approx(accuracies(outcome))
    assert any("loss" in row for row in rows)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mlflow_gets_one_run_until_it_is_overwritten(
    interrupted_once, arrays, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    mlflow = pytest.importorskip("mlflow")
    outcome, client = interrupted_once(mlflow="study"), mlflow.MlflowClient()
    experiment = [client.get_experiment_by_name("study").experiment_id]
    (run,) = client.search_runs(experiment)
    assert (run.info.status, run.data.params["lr"]) == ("FINISHED", "0.05")
    history = client.get_metric_history(run.info.run_id, "class_il")
    assert [point.value for point in history] == pytest.approx(accuracies(outcome))
    assert history[-1].step == outcome["steps"]
    again = cltrain.run(
        dataset=arrays, out=tmp_path / "run", overwrite=True, mlflow="study", **OPTIONS
    )
    assert len(client.search_runs(experiment)) == 2
    assert (
        again["accuracy"]
        == outcome["accuracy"]
        == cltrain.run(dataset=arrays, **OPTIONS)["accuracy"]
    )
    cltrain.run(dataset=arrays, out=tmp_path / "run", resume=True, mlflow="other")
    assert len(client.search_runs([client.get_experiment_by_name("other").experiment_id])) == 1


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_logger_needs_its_package_and_a_folder(arrays, tmp_path, monkeypatch, name):
    with pytest.raises(cltrain.InputError, match=f"{name} needs out="):
        cltrain.run(dataset=arrays, **{name: "study"})
    monkeypatch.setattr(loggers.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(cltrain.InputError, match=f"pip install {name}"):
        cltrain.run(dataset=arrays, out=tmp_path / "run", **{name: "study"})
    assert not (tmp_path / "run").exists()


def test_a_logger_that_fails_does_not_cost_the_run(arrays, tmp_path, monkeypatch):
    class Failing:
        def __init__(self, *_):
            pass

        def log(self, *_, **__):
            raise ConnectionError("the server has gone")

        close = log

    monkeypatch.setitem(loggers._KINDS, "mlflow", Failing)
    monkeypatch.setattr(loggers, "check_usable", lambda *_: None)
    with pytest.warns(UserWarning, match="goes on without it: the server has gone"):
        outcome = cltrain.run(dataset=arrays, out=tmp_path, mlflow="study", **OPTIONS)
    assert outcome["status"] == "finished"
