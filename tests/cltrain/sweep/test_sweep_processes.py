"""Several processes on one folder or one sweep."""

import collections
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cltrain
from cltrain import runner
from cltrain.cli import main
from cltrain.store import checkpoint
from cltrain.store import folder as locks
from cltrain.sweep import launchers
from tests.cltrain.experiments import patterns

ROOT = Path(__file__).parents[3]
PROBE = "tests.cltrain.sweep_plugins:Probe"
SWEEP = f"""\
dataset: data.npz
method: er
add: {PROBE}
device: cpu
tasks: 3
epochs: 1
seeds: [0, 1, 2]
sweep:
  - {{lr: 0.1, probe.run: a}}
  - {{lr: 0.03, probe.run: b}}
"""
ONCE = {f"{run} {seed} {task}": 1 for run in "ab" for seed in range(3) for task in range(3)}
RUN = ["run", "--config", "sweep.yaml", "--out", "out"]


def prepare(folder, patch):
    patch.chdir(folder)
    patch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
    patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    np.savez("data.npz", **patterns())
    Path("sweep.yaml").write_text(SWEEP)


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    prepare(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def one_by_one(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        prepare(tmp_path_factory.mktemp("serial"), patch)
        assert main(RUN) == 0
        return left_in("out")


def left_in(folder):
    """Each run's results but for the time, and its weights."""
    return {
        str(file.parent.relative_to(folder)): (
            json.loads(file.read_bytes()) | {"train_seconds": 0, "peak_memory_bytes": 0},
            [
                t.tolist()
                for t in checkpoint.read(file.parent)["learner"]["descent"]["model"].values()
            ],
        )
        for file in Path(folder).rglob("results.json")
    }


def begun():
    return collections.Counter(Path("tasks.log").read_text().splitlines())


def start(*flags):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "cltrain", *RUN, *flags], **pipes)


def test_jobs_give_the_bits_of_runs_one_by_one(one_by_one, capsys):
    assert main([*RUN, "--jobs", "2"]) == 0
    assert left_in("out") == one_by_one
    assert begun() == ONCE
    assert "run 6/6" in capsys.readouterr().err


def test_a_killed_worker_is_named_and_the_next_start_goes_on(one_by_one, capsys):
    Path("order").write_text("SIGKILL")
    assert main([*RUN, "--jobs", "2"]) == 1
    assert "process was killed" in capsys.readouterr().err
    assert main(RUN) == 0
    assert left_in("out") == one_by_one


def test_workers_save_and_end_when_the_sweeps_process_is_killed(one_by_one):
    Path("order").write_text("kill the parent")
    process = start("--jobs", "2")
    Path("parent").write_text(str(process.pid))
    process.communicate(timeout=300)  # The pipe ends only once every worker has.
    assert process.returncode == -signal.SIGKILL
    assert main(RUN) == 0
    assert left_in("out") == one_by_one
    assert begun() == ONCE


def test_three_processes_of_which_one_is_killed_leave_each_run_once_and_whole(one_by_one):
    Path("order").write_text("SIGKILL")
    processes = [start() for _ in range(3)]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert sorted(process.returncode for process in processes) == [-signal.SIGKILL, 0, 0], errors
    assert left_in("out") == one_by_one
    # Only the task that the kill cut off began twice.
    assert sorted(begun().values()) == [1] * 17 + [2]
    before = begun()
    assert main(RUN) == 0
    assert (left_in("out"), begun()) == (one_by_one, before)


def test_a_sweep_does_the_other_runs_and_then_waits_for_a_busy_one(one_by_one, monkeypatch):
    busy, take, waits = Path("out/lr=0.1,probe.run=a/seed-0"), locks.FolderLock.take, []
    busy.mkdir(parents=True)
    (other := filelock.FileLock(busy / locks.LOCK)).acquire()

    def freed(lock, **options):
        if options.get("waits"):
            waits.append((lock.folder, len(left_in("out"))))
            other.release()
        take(lock, **options)

    monkeypatch.setattr(locks.FolderLock, "take", freed)
    assert main(RUN) == 0
    assert (waits, left_in("out")) == ([(busy, 5)], one_by_one)


@pytest.mark.parametrize("manner", [{}, {"overwrite": True}, {"resume": True}])
def test_a_second_run_into_a_folder_is_refused_and_nothing_is_lost(manner):
    options = {"dataset": "data.npz", "tasks": 3, "epochs": 1, "add": PROBE, "out": "both"}
    Path("order").write_text("wait")
    first = threading.Thread(target=cltrain.run, kwargs=options | {"seed": 1})
    first.start()
    try:
        while first.is_alive() and not Path("order.taken").exists():
            time.sleep(0.02)
        before = {file: file.read_bytes() for file in Path("both").iterdir()}
        with pytest.raises(cltrain.InputError, match="another run is writing to both"):
            cltrain.run(**options, **manner, seed=2)
        assert {file: file.read_bytes() for file in Path("both").iterdir()} == before
    finally:
        Path("order.taken").unlink()
        first.join()
    outcome = json.loads(Path("both/results.json").read_bytes())
    assert (outcome["status"], outcome["config"]["seed"]) == ("finished", 1)


@pytest.mark.parametrize("has_ended", [False, True])
def test_of_two_runs_that_both_found_the_folder_empty_one_is_refused(monkeypatch, has_ended):
    options, new = {"dataset": "data.npz", "tasks": 1, "epochs": 1, "out": "both"}, runner._new
    other = locks.FolderLock(Path("both"))

    def overtaken(*arguments):
        monkeypatch.setattr(runner, "_new", new)
        cltrain.run(**options, seed=1) if has_ended else other.take()
        return new(*arguments)

    monkeypatch.setattr(runner, "_new", overtaken)
    message = "both already holds results" if has_ended else "another run is writing to both"
    with other, pytest.raises(cltrain.InputError, match=message):
        cltrain.run(**options, seed=2)
    assert [run["config"]["seed"] for run, _ in left_in("both").values()] == [1] * has_ended


def test_a_file_system_without_locks_is_noted(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with pytest.warns(UserWarning, match="has no locks"):
        assert cltrain.run(dataset="data.npz", epochs=1, out="run")["status"] == "finished"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 20), st.integers(0, 8), st.integers(1, 64))
def test_workers_are_spread_evenly(workers, gpus, cores):
    devices, threads = zip(*launchers.shares(workers, gpus, cores), strict=True)
    loads = [devices.count(f"cuda:{n}") for n in range(gpus)] or [devices.count(None)]
    assert sum(loads) == workers
    assert max(loads) - min(loads) <= 1
    assert len(set(threads)) == 1
    assert workers <= sum(threads) <= max(cores, workers)


def test_a_pre_empted_job_saves_and_is_queued_again(one_by_one, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setattr(launchers, "CLUSTER", "local")
    Path("order").write_text("SIGUSR2")
    Path("sweep.yaml").write_text(SWEEP.rsplit("  - ", 1)[0])
    assert main([*RUN, "--seeds", "1", "--launcher", "slurm", "--overwrite"]) == 0
    assert left_in("out") == {(name := "lr=0.1,probe.run=a/seed-1"): one_by_one[name]}
    assert begun() == {f"a 1 {task}": 1 for task in range(3)}
    (log,) = Path("out", launchers.LOGS).glob("*.err")
    assert "Stopped, and saved" in log.read_text()


def test_slurm_gets_one_array_with_the_options_and_its_refusal_is_shown(monkeypatch, capsys):
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text(
            '#!/bin/sh\ncp "$1" script\necho no such partition >&2\nexit 1'
        )
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    flags = "--launcher slurm --jobs 4 --slurm.partition a,b --slurm.minutes 30 --slurm.gpus 1"
    assert main([*RUN, *flags.split()]) == 1
    assert "Slurm refused the jobs: no such partition" in capsys.readouterr().err
    lines = Path("script").read_text().splitlines()
    for flag in ("array=0-5%4", "partition=a,b", "time=30", "gpus-per-node=1", "signal=USR2@90"):
        assert f"#SBATCH --{flag}" in lines


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--jobs", "0"], "--jobs must be at least 1"),
        (["--launcher", "pbs"], "unknown value of --launcher"),
        (["--slurm.partition", "a\nrm x"], "--slurm.partition must be one word"),
        (["--slurm.time", "5"], "unknown option"),
        (["--launcher", "slurm"], "--launcher slurm needs"),
    ],
)
def test_a_bad_launch_is_refused_before_any_run(monkeypatch, capsys, flags, message):
    monkeypatch.setattr(launchers.shutil, "which", lambda _: None)
    assert main([*RUN, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
