import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import clkernels as ck
from clkernels.ops import dispatch, squares
from cltrain.cli import COMMANDS, main
from cltrain.options.presets import DATASETS, PRESETS
from cltrain.strategy.resolving import resolve
from tests.cltrain.experiments import ALL_METHODS


def test_the_default_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run"]) == 0
    (file,) = tmp_path.glob("runs/*/results.json")
    stored, shown = json.loads(file.read_bytes()), capsys.readouterr()
    assert (stored["config"]["method"], stored["config"]["refresh"]) == ("derpp", "diagonal")
    assert stored["backends"]["fisher_ascent_"] in ("cpu", "cuda", "triton")
    assert stored["summary"]["class_il"] > 60
    assert f"Class-IL {stored['summary']['class_il']:.2f}" in shown.out
    assert "task 5/5" in shown.err


def test_a_flag_wins_over_its_preset(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    out = tmp_path / "[bold]out"
    flags = [
        "--preset",
        "mnist-derpp-500",
        "--method.alpha",
        "0.25",
        "--lr=0.01",
        "--out",
        str(out),
    ]
    assert main(["run", "--dataset", str(tmp_path / "data.npz"), *flags]) == 0
    config = json.loads((out / "results.json").read_bytes())["config"]
    assert config["method_options"] == {"alpha": 0.25, "beta": 0.5}
    assert (config["lr"], config["batch_size"], config["refresh"]) == (0.01, 10, "none")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_resolves_also_with_another_method(preset):
    assert resolve({"preset": preset}).config.method == PRESETS[preset]["method"]
    assert resolve({"preset": preset, "method": "er"}).config.lr == PRESETS[preset]["lr"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method.alfa", "1"], "Did you mean '--method.alpha'"),
        (["--dataset", "absent.npz"], "absent.npz does not exist"),
        (["--dataset", "cifar"], "unknown data set"),
        (["--model", "vgg"], "unknown model"),
        (["--lr", "fast"], "--lr must be a finite number"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["run", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def in_new_process(*words):
    """What the command prints, and the modules that it has imported."""
    command = [sys.executable, "-X", "importtime", "-m", "cltrain", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_loads_no_torch(command):
    shown, loaded = in_new_process(*command, "--help")
    assert shown.startswith(" ".join(["usage: clkernels", *command]))
    assert "cltrain.cli" in loaded
    assert not loaded & {"torch", "numpy"}


def test_a_report_loads_no_torch_and_predicting_no_training(tmp_path):
    stored = Path(__file__).parents[1] / "format_1"
    shown, loaded = in_new_process("report", stored / "results.json", "--out", tmp_path)
    assert "index.html" in shown
    assert not loaded & {"torch", "scipy"}
    np.save(tmp_path / "x.npy", np.load(stored / "methods/data.npz")["x_test"][:1])
    shown, loaded = in_new_process("predict", stored / "methods/er", tmp_path / "x.npy")
    assert shown
    assert not loaded & {"cltrain.runner", "torch._dynamo", "torchvision", "timm", "scipy", "rich"}


def test_the_help_of_run_has_a_section_for_each_group_and_names_all_methods(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "The replay memory: --replay-size X" in shown
    assert f"--method NAME --help. Methods: {', '.join(ALL_METHODS)}" in shown


def test_a_methods_help_shows_its_own_options_and_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--method", "koppa", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--method.prototypes" in shown
    assert "--method.alpha" not in shown
    assert "The learning rate. Default: 0.001." in shown


def test_list_names_everything_and_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cltrain", "list"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {*ALL_METHODS, *DATASETS, *PRESETS} <= set(done.stdout.split())
    assert "torch" not in done.stderr


def test_the_library_loads_nothing_heavy_beside_torch():
    code = "import sys, torch; a = set(sys.modules); import clkernels; print(*set(sys.modules) - a)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = {name.partition(".")[0] for name in done.stdout.split()}
    assert loaded - sys.stdlib_module_names <= {"clkernels", "torch"}
    assert "torch._dynamo" not in done.stdout.split()


def test_info_names_each_ops_backend(capsys):
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert all(op in shown for op in ck.explain_backends())
    assert "C++ kernel" in shown


def test_check_covers_every_op_and_catches_a_kernel_that_does_nothing(monkeypatch, capsys):
    assert main(["check"]) == 0
    assert "0 failed, 0 skipped" in capsys.readouterr().out
    monkeypatch.setattr(dispatch, "_missing", lambda *_: "it was not built")
    assert (main(["check"]), main(["check", "--strict"])) == (0, 1)
    monkeypatch.undo()
    monkeypatch.setitem(squares._KERNELS.by_backend, "cpu", lambda *_: None)
    assert main(["check"]) == 1
