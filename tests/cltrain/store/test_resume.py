import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cltrain
from cltrain.cli import main
from cltrain.progress import loggers
from cltrain.store import checkpoint
from cltrain.training.stepper import Stepper
from cltrain.training.trainer import Trainer
from tests.cltrain.experiments import METHODS, as_folders, patterns, suited

FIXTURE = Path(__file__).parents[1] / "format_1"
BASE = {"tasks": 3, "epochs": 2, "batch_size": 4, "train_per_class": 5, "test_per_class": 3}
BASE |= {"buffer_size": 12, "augment": True, "device": "cpu"}
CASES = [{"method": name} for name in METHODS] + [
    {"method": "derpp", "refresh": "diagonal", "model": "convnet", "momentum": 0.5, "add": "pronc"},
    {"method": "pronc", "refresh": "kfac", "refresh.first_task": 2, "optimizer": "adam"},
    {"method": "er", "analyze": True, "analyze_every": 4, "schedule": "continuous", "steps": 7},
    {"method": "ewc", "precision": "fp16", "method.curvature": "ekfac", "fused": True},
    {"method": "joint", "optimizer": "natural", "scenario": "permuted", "augment": False},
    {"method": "coda", "add": "ova", "ova.refit": 3, "augment": False},
]


def ending(folder):
    """All that a run leaves but its costs: the results, and each tensor and count of its state."""
    stored, results = checkpoint.read(folder), json.loads((folder / "results.json").read_bytes())
    assert results == stored["results"]
    costs = dict.fromkeys(["train_seconds", "peak_memory_bytes", "flops"])
    state = [stored["learner"], stored["position"], results | costs]
    leaves, structure = torch.utils._pytree.tree_flatten(state)
    return [own.tolist() if torch.is_tensor(own) else own for own in leaves], str(structure)


@pytest.fixture
def interrupting(monkeypatch):
    """Sends Ctrl-C after every so many steps."""
    earlier, step = signal.signal(signal.SIGINT, signal.default_int_handler), Stepper.step

    def install(every):
        def interrupted(stepper, *columns):
            loss = step(stepper, *columns)
            if stepper.steps % every == 0:
                os.kill(os.getpid(), signal.SIGINT)
            return loss

        monkeypatch.setattr(Stepper, "step", interrupted)

    yield install
    signal.signal(signal.SIGINT, earlier)


def until_finished(**options):
    """Returns the number of stops. Each attempt builds everything anew, under another seed."""
    for stops in range(50):
        torch.manual_seed(stops)
        try:
            cltrain.run(resume=True, **{k: v() if callable(v) else v for k, v in options.items()})
        except KeyboardInterrupt:
            continue
        return stops
    raise AssertionError("the run makes no progress")


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_every_method_resumes_to_the_same_bits(arrays, tmp_path, interrupting, monkeypatch, case):
    options = suited(BASE | case) | {"dataset": arrays}
    cltrain.run(out=tmp_path / "whole", **options)
    interrupting(5)  # within an epoch, and at the end of one
    save = Trainer._save

    def also_between_tasks(own, order):
        own.signals.received = signal.SIGINT if own.steps_in_task is None else own.signals.received
        save(own, order)

    monkeypatch.setattr(Trainer, "_save", also_between_tasks)
    assert until_finished(out=tmp_path / "broken", **options) >= 2
    assert ending(tmp_path / "broken") == ending(tmp_path / "whole")


def with_dropout():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Dropout(), nn.Linear(9, 6))


def test_streamed_files_and_dropout_resume_too(arrays, tmp_path, interrupting):
    as_folders(tmp_path / "data", arrays)
    options = BASE | {"dataset": tmp_path / "data", "stream": True}
    cltrain.run(out=tmp_path / "whole", model=with_dropout(), **options)
    interrupting(4)
    assert until_finished(out=tmp_path / "broken", model=with_dropout, **options) == 4
    assert ending(tmp_path / "broken") == ending(tmp_path / "whole")


def resuming_command(flags, started, most_bytes=None):
    torch.set_num_threads(1)
    if most_bytes:  # a write past it fails as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    opened = loggers.opened  # By then, signals wait for a checkpoint.
    loggers.opened = lambda *arguments: (started.send(None), opened(*arguments))[1]
    raise SystemExit(main(["run", "--resume", *flags]))


@pytest.fixture
def launch(tmp_path):
    """Starts the command in a new process, and returns that once it trains."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cltrain.runner", "torch._dynamo"])
    np.savez(tmp_path / "data.npz", **patterns())
    flags = f"--dataset {tmp_path}/data.npz --tasks 3 --epochs 14 --batch-size 8 --device cpu"
    flags += " --checkpoint-every 1"

    def start(name, most_bytes=None):
        reader, writer = context.Pipe(duplex=False)
        own = [*flags.split(), "--buffer-size", "50", "--out", str(tmp_path / name)]
        process = context.Process(target=resuming_command, args=(own, writer, most_bytes))
        process.start()
        writer.close()
        reader.recv()
        return process

    return start


def exit_code(process):
    process.join(300)
    return process.exitcode


def test_killed_at_twenty_random_moments_it_ends_the_same(tmp_path, launch):
    whole, start = launch("whole"), time.perf_counter()
    assert exit_code(whole) == 0
    seconds, moments, kills = time.perf_counter() - start, random.Random(0), 0
    while kills < 20:
        process = launch("broken")
        time.sleep(moments.uniform(0, seconds / 5))
        process.kill()
        kills += exit_code(process) == -signal.SIGKILL
        if process.exitcode == 0:
            assert ending(tmp_path / "broken") == ending(tmp_path / "whole")
            shutil.rmtree(tmp_path / "broken")
    assert exit_code(launch("broken")) == 0
    assert ending(tmp_path / "broken") == ending(tmp_path / "whole")


def test_sigterm_saves_and_a_full_disk_leaves_that_intact(tmp_path, launch):
    process = launch("run")
    process.terminate()
    assert exit_code(process) == -signal.SIGTERM
    saved = (tmp_path / "run" / "checkpoint.pt").read_bytes()
    assert exit_code(launch("run", most_bytes=20_000)) == 1
    assert (tmp_path / "run" / "checkpoint.pt").read_bytes() == saved
    assert not list((tmp_path / "run").glob("*.partial"))
    assert exit_code(launch("run")) == exit_code(launch("whole")) == 0
    assert ending(tmp_path / "run") == ending(tmp_path / "whole")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named(arrays, tmp_path):
    (tmp_path / "checkpoint.pt.partial").symlink_to("/dev/full")
    with pytest.raises(cltrain.RunError, match=r"cannot write .*checkpoint\.pt: No space left"):
        cltrain.run(dataset=arrays, out=tmp_path, **BASE)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda _: b"",
        lambda data: data[:30000] + b"?" + data[30001:],
    ],
    ids=["truncated", "empty", "one byte"],
)
def test_a_damaged_checkpoint_is_named_and_the_previous_one_goes_on(arrays, tmp_path, damage):
    cltrain.run(dataset=arrays, out=tmp_path, **BASE)
    expected, file = ending(tmp_path), tmp_path / "checkpoint.pt"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(cltrain.InputError, match=r"cut short or damaged\. Remove it.*previous"):
        cltrain.run(dataset=arrays, out=tmp_path, resume=True)
    file.unlink()
    cltrain.run(dataset=arrays, out=tmp_path, resume=True)
    assert ending(tmp_path) == expected


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code_and_a_newer_one_is_refused(tmp_path):
    for contents, message in (
        ({"format": 1, "learner": Planted(tmp_path / "ran")}, "more than tensors"),
        ({"format": 2}, "newer format 2: upgrade"),
        ({"weight": torch.ones(1)}, "no checkpoint of clkernels"),
    ):
        torch.save(contents, tmp_path / "checkpoint.pt")
        with pytest.raises(cltrain.InputError, match=message):
            cltrain.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.1, "epochs": 3}, "--lr was 0.03, and is now 0.1; --epochs was 2, and is now 3"),
        ({"method": "er"}, "--method was derpp, and is now er"),
        ({"method_options": {"alpha": "0.2"}}, "--method.alpha was 0.1, and is now 0.2"),
        ({"add": "cpr"}, "--add was none, and is now cpr"),
        ({"preset": "mnist-derpp-500"}, "--batch-size was 4, and is now 10"),
        (
            {"dataset": patterns() | {"y_test": np.arange(60) // 10}},
            "the test samples.*are not those",
        ),
        ({"dataset": None}, "came from Python"),
        (
            {"resume": False},
            "already holds results: choose another --out, --resume, or --overwrite",
        ),
        ({"overwrite": True}, "without --overwrite"),
    ],
)
def test_a_difference_is_named_and_nothing_is_touched(arrays, tmp_path, change, message):
    cltrain.run(dataset=arrays, out=tmp_path, **BASE)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(**{"dataset": arrays, "out": tmp_path, "resume": True} | change)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_folder_alone_resumes_from_anywhere(
    arrays, tmp_path, interrupting, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **arrays)
    flags = [
        "run",
        "--dataset",
        "data.npz",
        "--method",
        "der",
        "--method.alpha",
        "0.3",
        "--epochs=1",
    ]
    assert main([*flags, "--out", "whole"]) == 0
    interrupting(8)
    assert main([*flags, "--out", "broken"]) == 130
    assert "To go on: clkernels run --resume --out broken" in capsys.readouterr().err
    monkeypatch.chdir(tmp_path / "whole")
    assert main(["run", "--resume", "--out", "../broken", "--eval-batch-size", "7"]) == 0
    first, second = (
        cltrain.load(tmp_path / name).model.state_dict() for name in ("whole", "broken")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_sweep_goes_on_within_a_run(tmp_path, interrupting):
    flags = [
        "run",
        "--seeds",
        "0,1",
        "--train-per-class",
        "9",
        "--epochs",
        "1",
        "--out",
        str(tmp_path),
    ]
    interrupting(3)
    assert [main(flags) for _ in range(3)] == [130, 130, 0]


def test_the_stored_format_1_still_opens_predicts_and_resumes(tmp_path):
    """`tools/make_format_fixture.py` wrote it. It must never be written again."""
    shutil.copytree(FIXTURE, tmp_path / "run")
    stored = json.loads((FIXTURE / "results.json").read_bytes())
    trained, data = cltrain.load(tmp_path / "run", device="cpu"), np.load(FIXTURE / "data.npz")
    assert (trained.results, stored["format"]) == (stored, 1)
    hits = np.array(trained.predict(data["x_test"])) == data["y_test"]
    assert 100 * hits.mean() == pytest.approx(stored["summary"]["class_il"])
    assert main(["report", str(tmp_path / "run")]) == 0
    (tmp_path / "run" / "checkpoint.pt").unlink()
    resumed = cltrain.run(dataset=FIXTURE / "data.npz", out=tmp_path / "run", resume=True)
    assert resumed["accuracy"] == stored["accuracy"]
    assert resumed["analysis"]["cga"] == pytest.approx(stored["analysis"]["cga"], rel=1e-3)


@pytest.mark.parametrize(("every", "writes"), [(None, 2), (0, 3), (1, 9)])
def test_a_large_checkpoint_is_written_as_seldom_as_its_cost_asks(
    arrays, tmp_path, monkeypatch, every, writes
):
    model, written, write = with_dropout(), [], checkpoint.write
    model.register_buffer("backbone", torch.zeros(5 << 20))

    def on_a_slow_disk(*arguments):
        written.append(write(*arguments))
        clock.append(100.0)

    clock, real = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + sum(clock))
    monkeypatch.setattr(checkpoint, "write", on_a_slow_disk)
    cltrain.run(model=model, dataset=arrays, out=tmp_path, checkpoint_every=every, **BASE)
    assert len(written) == writes
    assert checkpoint.read(tmp_path)["results"]["status"] == "finished"


def test_a_long_task_still_gets_checkpoints(tmp_path):
    pace = checkpoint.Pace(None)
    (tmp_path / "checkpoint.pt").touch()
    pace.wrote(tmp_path, seconds=5.0)
    pace.since -= 50
    assert not pace.due_after_epoch(1)
    pace.since -= 51
    assert pace.due_after_epoch(2)
