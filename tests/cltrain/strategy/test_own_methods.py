"""A method or plug-in from outside the package gets all that a built-in one has."""

import importlib
import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import cltrain
from cltrain import InputError, LossTerm, Plugin, Strategy
from cltrain.cli import main
from cltrain.errors import Notice
from cltrain.training.trainer import Trainer
from tests.cltrain import emulated_graphs
from tests.cltrain.own_methods import Mixed, Near
from tests.helpers import flat

EXAMPLE = Path(__file__).parents[3] / "python" / "examples" / "er_ace.py"
SMALL = {"tasks": 3, "epochs": 2, "batch_size": 8, "buffer_size": 40, "device": "cpu"}
FLAGS = ["--dataset=data.npz", *(f"--{k.replace('_', '-')}={v}" for k, v in SMALL.items())]


@pytest.fixture
def folder(tmp_path, monkeypatch, arrays):
    """A user's working folder, with ER-ACE in my_file.py."""
    shutil.copy(EXAMPLE, tmp_path / "my_file.py")
    np.savez(tmp_path / "data.npz", **arrays)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield tmp_path
    for name in ("my_file", "moved"):
        sys.modules.pop(name, None)


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def weights(folder, **classes):
    return flat(cltrain.load(folder, device="cpu", **classes).model.parameters())


def test_the_example_is_short_and_uses_public_names_only():
    lines = EXAMPLE.read_text().splitlines()
    assert len(lines) <= 40
    assert [line for line in lines if "import" in line and "cltrain" in line] == ["import cltrain"]


def test_it_runs_from_the_command_line_with_its_flags_refresh_and_analysis(folder, capsys, arrays):
    words = ["run", "--method", "my_file:ERACE", "--refresh=diagonal", "--analyze", *FLAGS]
    assert main([*words, "--method.replay-weight", "2", "--out=two"]) == 0
    assert main([*words, "--out=one"]) == 0
    assert results("two")["config"]["method_options"] == {"replay_weight": 2.0}
    assert results("two")["summary"]["class_il"] > 90
    assert results("two")["analysis"]["expected_forgetting"] is not None
    assert not torch.equal(weights("one"), weights("two"))
    np.save("some.npy", arrays["x_test"][:6])
    capsys.readouterr()
    assert main(["predict", "two", "some.npy"]) == 0
    assert [line[-1] for line in capsys.readouterr().out.splitlines()] == list("012345")


def test_help_shows_its_options(folder, capsys):
    plugin = "tests.cltrain.own_methods:Near"
    with pytest.raises(SystemExit):
        main(["run", "--method", "my_file:ERACE", "--add", plugin, "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--method.replay-weight X Weight of the loss on replayed samples. Default: 1.0." in shown
    assert "--near.weight X Weight of the distance" in shown


def test_a_sweep_and_a_report_compare_it_with_a_baseline(folder):
    Path("sweep.yaml").write_text("seeds: [0, 1]\nsweep:\n  method: [derpp, 'my_file:ERACE']\n")
    assert main(["run", "--config=sweep.yaml", "--out=runs", *FLAGS]) == 0
    assert len(list(folder.glob("runs/*/seed-*/results.json"))) == 4
    assert main(["report", "runs"]) == 0
    page = next(folder.glob("runs/report/*.html")).read_text()
    assert "my_file:ERACE" in page
    assert "derpp" in page


def test_it_resumes_to_the_same_bits_with_a_plug_in(folder, monkeypatch):
    words = ["run", "--method=my_file.py:ERACE", "--refresh=diagonal", *FLAGS]
    words += ["--add=tests.cltrain.own_methods:Near", "--near.weight=0.25"]
    assert main([*words, "--out=whole"]) == 0
    learn = Trainer._learn

    def stops_before_the_last(self, task):
        if task.index == 2:
            raise KeyboardInterrupt
        learn(self, task)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_learn", stops_before_the_last)
        assert main([*words, "--out=parts"]) == 130
    assert main(["run", "--resume", "--out=parts"]) == 0
    assert results("parts")["config"]["add_options"] == {"near": {"weight": 0.25}}
    assert torch.equal(weights("parts"), weights("whole"))


def test_a_file_that_has_moved_is_named_and_can_be_given_again(folder):
    assert main(["run", "--method=my_file:ERACE", "--out=run", *FLAGS]) == 0
    before = weights("run")
    Path("my_file.py").rename("moved.py")
    del sys.modules["my_file"]
    importlib.invalidate_caches()
    with pytest.raises(InputError, match=r"cannot be imported.*--method FILE\.py:ERACE"):
        cltrain.load("run")
    assert torch.equal(weights("run", method="moved.py:ERACE"), before)


def test_a_class_from_a_function_must_be_passed_again(tmp_path, arrays):
    class Local(Mixed):
        pass

    cltrain.run(method=Local, add=[Near], dataset=arrays, out=tmp_path, **SMALL)
    with pytest.raises(InputError, match=r"method=Local, to cltrain\.run or cltrain\.load"):
        cltrain.load(tmp_path)
    with pytest.raises(InputError, match="--method was"):
        cltrain.load(tmp_path, method=Mixed)
    assert len(cltrain.load(tmp_path, method=Local).predict(arrays["x_test"])) == 60


def test_an_installed_package_offers_its_method_by_name(folder, capsys):
    metadata = folder / "offering-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: offering\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[clkernels.methods]\nmine = my_file:ERACE\n")
    sys.path.append(str(folder))
    assert main(["list", "methods"]) == 0
    assert "mine" in capsys.readouterr().out
    assert main(["run", "--method=mine", "--out=run", *FLAGS]) == 0
    assert results("run")["config"]["method"] == "mine"
    assert cltrain.load("run").class_names == list("012345")


def test_it_runs_eagerly_unless_it_declares_that_it_can_be_captured(arrays, monkeypatch):
    replays, options = emulated_graphs.install(monkeypatch), SMALL | {"fused": True, "lr": 2**-6}
    with pytest.warns(Notice, match="Mixed does not declare that its step can be captured"):
        eager = cltrain.run(method=Mixed, dataset=arrays, **options)
    assert not replays
    declared = type("Declared", (Mixed,), {"capture_blocker": None})
    captured = cltrain.run(method=declared, dataset=arrays, **options)
    assert replays
    assert captured["feature_shift"] == eager["feature_shift"]


def method(parent=Strategy, **body):
    return type("Mine", (parent,), body)


def with_term(*term):
    return method(terms=lambda self: [LossTerm(*term)])


@dataclass(frozen=True)
class WithTensor:
    scale: torch.Tensor | None = None


class Undecorated:
    weight: float = 1.0


def zero(batch, outputs):
    return 0 * outputs.logits.sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": dict}, "no subclass of cltrain.Strategy"),
        ({"method": Near}, "give it to --add"),
        ({"add": [Mixed]}, "give it to --method"),
        ({"method": 3}, "a name or a class"),
        ({"method": "nowhere:Mine"}, "cannot be imported"),
        ({"method": method(Options=Undecorated)}, "under @dataclass"),
        ({"method": method(Options=WithTensor)}, "scale must be a bool, int"),
        ({"method": method(cltrain.methods.DER, Options=Near.Options)}, "lacks alpha"),
        ({"add": [Near], "add_options": {Near: {"wieght": 1}}}, "Did you mean 'near.weight'"),
        ({"add": [Near], "add_options": {"near": {"weight": "x"}}}, "a finite number"),
        ({"method": method(end_task=lambda self: None)}, r"end_task must .* \(self, task\)"),
        ({"method": method(end_tasks=lambda self, task: None)}, "Did you mean end_task"),
        ({"method": method(loss=lambda self, step: None)}, "never calls .*Mine.loss"),
        ({"method": method(__init__=lambda self, context, options: None)}, "super"),
        ({"method": method(terms=lambda self: LossTerm(zero))}, "a list of cltrain.LossTerm"),
        ({"method": with_term(lambda outputs: 0)}, r"function of \(batch, outputs\)"),
        ({"method": with_term(lambda batch, outputs: outputs.logits)}, "a scalar tensor"),
        ({"method": with_term(zero, "memory")}, "the source of zero must be"),
        ({"method": method(Mixed, stores=False)}, "set `stores = True`"),
        ({"method": method(forward=lambda self, batch: batch.inputs)}, "cltrain.Outputs"),
        ({"method": method(cltrain.methods.ICaRL, stores=True)}, "nothing may set `stores`"),
        ({"add": [method(Plugin, forward=lambda self, batch: 0)]}, "has no hook forward"),
        ({"method": method(scores=lambda self, outputs: 0), "add": "pronc"}, "would be ignored"),
    ],
)
def test_a_mistake_is_named_before_any_weight_changes(arrays, options, message):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 6))
    before = flat(model.parameters()).clone()
    with pytest.raises(InputError, match=message):
        cltrain.run(model=model, dataset=arrays, **SMALL | {"method": "er"} | options)
    assert torch.equal(flat(model.parameters()), before)


def test_the_page_on_writing_a_method_can_be_followed(folder):
    page = (EXAMPLE.parents[2] / "docs" / "own_method.md").read_text("utf-8")
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    first = dict(reversed(blocks))
    Path("my_file.py").write_text(first["python"])
    Path("compare.yaml").write_text(first["yaml"])
    assert first["python"] in EXAMPLE.read_text()
    for line in (line for kind, text in blocks if kind == "sh" for line in text.splitlines()):
        words = line.split()[1:]
        if "--help" not in words:
            assert main(words + ["--epochs=1", "--train-per-class=20"] * (words[0] == "run")) == 0
    assert "my_file:ERACE" in next(folder.glob("runs/compare/report/*.html")).read_text()
