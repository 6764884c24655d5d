"""`clkernels check --method` finds each planted fault, and none in a sound method."""

import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cltrain
from cltrain.authoring import capturable, consistency, findings
from cltrain.authoring.trial import Trial
from cltrain.cli import main

EXAMPLE = Path(__file__).parents[3] / "python" / "examples" / "er_ace.py"


class Sound(cltrain.methods.ExperienceReplay):
    """Keeps a running mean of the logits, in the right way."""

    capture_blocker = None

    def __init__(self, context, options):
        super().__init__(context, options)
        self.mean = torch.zeros(10, device=self.device)

    def terms(self):
        return [cltrain.LossTerm(self.added)]

    def added(self, batch, outputs):
        wanted = self.mean + F.one_hot(batch.labels, 10)
        return 0.01 * self.factor(batch, outputs) * (outputs.logits - wanted).square().mean()

    def factor(self, batch, outputs):
        return 1

    def record(self, step, logits):
        super().record(step, logits)
        self.mean.lerp_(logits.mean(0), 0.1)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def faulty(**body):
    return type("Faulty", (Sound,), {"capture_blocker": None} | body)


def counting(self, batch, outputs):
    self.calls = getattr(self, "calls", 0) + 1
    return 1


def rebinding(self, step, logits):
    super(Sound, self).record(step, logits)
    self.mean = self.mean.lerp(logits.mean(0), 0.1)


def noting_the_task(self, task):
    self.bias = torch.arange(10.0)


def adding_a_layer(self, task, optimizer):
    self.layer = torch.nn.Linear(2, 2)


def biased(self, outputs):
    return outputs.logits + getattr(self, "bias", 0)


def centred(self, outputs):
    return outputs.logits - outputs.logits.mean(0)


def drawing(self, batch, outputs):
    return torch.rand((), generator=self.context.generator)


CHECKS = {
    "repeatable": consistency.fault_in_repeating,
    "resumable": lambda trial: consistency.fault_in_resuming(trial, trial.run()),
    "predictions": lambda trial: consistency.fault_in_predictions(trial.run()),
    "capturable": capturable.fault_in_capturing,
}


@pytest.mark.parametrize("check", CHECKS)
def test_a_sound_method_passes(check):
    assert CHECKS[check](Trial.of({"method": Sound})) is None


@pytest.mark.parametrize(
    ("check", "body", "message"),
    [
        ("repeatable", {"factor": lambda *_: torch.rand(())}, "different losses or gradients"),
        ("repeatable", {"factor": counting}, "changes Faulty.calls"),
        ("resumable", {"load_state_dict": lambda *_: None}, "other values in Faulty.mean"),
        ("resumable", {"end_task": noting_the_task, "scores": biased}, "values in Faulty.bias"),
        ("resumable", {"factor": lambda *_: random.random()}, "Even two unbroken runs"),
        ("resumable", {"state_dict": lambda _: {"x": torch.nn.ReLU()}}, "pickled code"),
        ("predictions", {"scores": centred}, "leaks the task's identity"),
        ("capturable", {"factor": lambda _, b, o: b.labels.max().item()}, "`item` reads"),
        ("capturable", {"factor": lambda _, b, o: len(b.labels.unique())}, "makes the host wait"),
        ("capturable", {"factor": lambda _, b, o: b.labels[b.labels > 0].sum()}, "`index` makes"),
        ("capturable", {"factor": lambda _, b, o: b.labels[[0, 1]].sum()}, "from the host"),
        ("capturable", {"factor": drawing}, "`generators()` does not return"),
        ("capturable", {"factor": counting}, "changes Faulty.calls in Python"),
        ("capturable", {"factor": lambda *_: random.random()}, "other ops, numbers or tensors"),
        ("capturable", {"record": rebinding}, "other ops, numbers or tensors"),
    ],
)
def test_a_planted_fault_is_found_and_named(check, body, message):
    assert message in CHECKS[check](Trial.of({"method": faulty(**body)}))


@pytest.mark.parametrize(
    ("body", "question", "message"),
    [
        ({"end_task": lambda *_: {}["mean"]}, "small run", r"checking.py, line \d+, it raises Key"),
        ({"load_state_dict": lambda _, state: state["x"]}, "resumed", r"line \d+, it raises Key"),
        ({"begin_task": adding_a_layer}, "resumed", r"Faulty.layer .* `build_for_task`"),
    ],
)
def test_an_error_in_the_method_is_an_answer_with_its_line(body, question, message):
    (finding,) = (f for f in findings(Trial.of({"method": faulty(**body)})) if f.fault)
    assert question in finding.question
    assert re.search(message, finding.fault)
    assert finding.fails


@pytest.mark.parametrize("method", ["derpp", "pronc", "ewc", "vcl", "koppa"])
def test_built_in_methods_pass(method, capsys):
    assert main(["check", "--method", method, "--strict", "--train-per-class=10"]) == 0
    assert capsys.readouterr().out.count("? Yes.") == 4


def test_the_command_fails_only_for_what_makes_results_wrong(capsys):
    assert main(["check", "--method", f"{EXAMPLE}:ERACE", "--method.replay-weight=2"]) == 0
    assert main(["check", "--add", "tests.cltrain.own_methods:Near"]) == 0
    assert "set `capture_blocker = None`" in capsys.readouterr().out
    assert main(["check", "--method", "gem"]) == 0
    assert "CUDA graph? No." in capsys.readouterr().out
    assert main(["check", "--epochs=1"]) == 2


def test_the_command_fails_for_a_fault(tmp_path, capsys):
    (tmp_path / "leaky.py").write_text(
        "import cltrain\n"
        "class Leaky(cltrain.Strategy):\n"
        "    def scores(self, outputs):\n"
        "        return outputs.logits + outputs.logits.mean(0)\n"
    )
    assert main(["check", "--method", f"{tmp_path / 'leaky.py'}:Leaky"]) == 1
    assert "independent of its batch? No." in capsys.readouterr().out
