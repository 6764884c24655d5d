"""What a run does to the process around it, and what signals and failed writes do to a run."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import cltrain
from cltrain.cli import main
from cltrain.progress import loggers
from cltrain.training import devices, process
from tests.cltrain.experiments import as_folders

QUICK = {"tasks": 2, "steps": 3, "device": "cpu"}


def test_only_the_command_tunes_the_allocator(arrays, tmp_path, monkeypatch):
    asked, keeping = [], process.keeping_freed_memory
    monkeypatch.setattr(
        process, "keeping_freed_memory", lambda on: asked.append(on) or keeping(False)
    )
    np.savez(file := tmp_path / "data.npz", **arrays)
    flags = ["--tasks", "1", "--steps", "1", "--device", "cpu", "--out", str(tmp_path / "run")]
    assert main(["run", "--dataset", str(file), *flags]) == 0
    cltrain.run(dataset=file, **QUICK)
    assert asked == [True, False, False]


def test_the_import_path_is_put_back_but_serves_until_the_run_ends(arrays, tmp_path):
    (tmp_path / "late_neighbour.py").write_text("")
    (file := tmp_path / "late_importer.py").write_text(
        "import cltrain\nclass Mine(cltrain.Strategy):\n"
        "    def end_task(self, task):\n        import late_neighbour\n"
    )
    before = list(sys.path)
    cltrain.run(dataset=arrays, method=f"{file}:Mine", out=tmp_path / "run", **QUICK)
    cltrain.load(tmp_path / "run")
    assert sys.path == before
    assert "late_neighbour" in sys.modules


def test_a_deterministic_run_puts_the_environment_back(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with devices._deterministic():
        assert "CUBLAS_WORKSPACE_CONFIG" in os.environ
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ


def test_a_users_method_gets_a_whole_optimizer(arrays):
    calls = []

    class Hooked(cltrain.Strategy):
        def begin_task(self, task, optimizer):
            if not self.tasks_done:
                optimizer.register_step_post_hook(lambda own, *_: calls.append(len(own.state)))
                optimizer.param_groups[0]["momentum"] = 0.9

    assert cltrain.run(dataset=arrays, method=Hooked, **QUICK)["steps"] == 6
    assert calls == [6] * 6  # The MLP has six tensors, each with a momentum.


def test_tasks_without_steps_are_logged_apart(arrays, tmp_path, monkeypatch):
    places = []
    monkeypatch.setattr(loggers.Loggers, "log", lambda _, at, row: places.append((at, row)))
    options = QUICK | {"tasks": 3, "tensorboard": True}
    cltrain.run(dataset=arrays, method="ncm", out=tmp_path, **options)
    assert [at for at, row in places if "class_il" in row] == [3, 4, 5]


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="it needs a signal's sender")
def test_a_signal_to_the_whole_job_saves_a_checkpoint_with_workers(arrays, tmp_path):
    as_folders(tmp_path / "images", arrays)
    (tmp_path / "signalling.py").write_text(
        "import os, signal, time, cltrain\nclass Mine(cltrain.Strategy):\n"
        "    def record(self, step, logits):\n"
        "        os.killpg(0, signal.SIGTERM)\n        time.sleep(1)\n"
    )
    flags = (
        "--dataset images --method signalling:Mine --stream --workers 2 --batch-size 2 --out run"
    )
    command = [sys.executable, "-m", "cltrain", "run", "--device", "cpu", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, start_new_session=True, check=False)
    assert done.returncode == -signal.SIGTERM
    assert torch.load(tmp_path / "run/checkpoint.pt")["position"]["steps_in_task"] == 1


def test_a_worker_of_a_sweep_ends_though_its_run_has_dropped_the_first_signal():
    program = (
        "import multiprocessing, signal, threading, time\n"
        "from cltrain.sweep import launchers\n"
        "signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))\n"
        "lifeline, held_end = multiprocessing.Pipe(duplex=False)\n"
        "watch = launchers._end_with_parent\n"
        "threading.Thread(target=watch, args=(lifeline,), daemon=True).start()\n"
        "held_end.close()\n"
        "time.sleep(30)\n"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGTERM
    )
