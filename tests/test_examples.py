import importlib.util
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import clkernels as ck
from cltrain.cli import main
from tests.cltrain.experiments import as_folders, patterns
from tests.helpers import flat, relative_error

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "python" / "examples"
NEEDS = {
    "avalanche_plugins": "avalanche",
    "lightning_module": "lightning",
    "two_text_tasks": "transformers",
}
# This one downloads its model, so a test of its own gives it a small one.
OFFLINE = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"two_text_tasks"})


def example(name):
    if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
        pytest.skip("needs the examples extra")
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def readme_blocks(language):
    text = (ROOT / "README.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("name", OFFLINE)
def test_each_example_learns(name):
    assert example(name)["main"]() > 80


def test_ewc_forgets_less_of_the_first_text():
    names = example("two_text_tasks")
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 7, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    # The same words follow each other in two different orders.
    tasks = [names["task_of"](torch.arange(20_000) * step % 7, 400) for step in (1, 3)]
    forgetting = {}
    for name in ("fine-tuning", "EWC and refresh"):
        torch.manual_seed(0)
        model, method = GPT2LMHeadModel(config), names["METHODS"][name]
        (learned,), (kept, _) = names["learn_in_turn"](model, tasks, **method)
        forgetting[name] = kept - learned
    assert forgetting["EWC and refresh"] < forgetting["fine-tuning"] / 2
    assert forgetting["fine-tuning"] > 0.1


def test_the_readmes_code_runs_on_the_kernels():
    (code,), names = readme_blocks("python"), {}
    with ck.record_backends() as used:
        exec(code, names)
    assert used["fisher_ascent_"] == "cpu"
    assert names["loss"] < 1


def test_the_readmes_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = ["ant", "bee", "cat", "dog", "eel", "fox"]
    path, label, _ = as_folders(tmp_path / "photos", patterns(), names)[-1]
    (tmp_path / "new.png").write_bytes((tmp_path / "photos" / path).read_bytes())
    later = {
        key: rows[:24] // 2 if key[0] == "x" else rows[:24] for key, rows in patterns().items()
    }
    as_folders(tmp_path / "next-week", later, [*names[1:], "gnu"])
    (tmp_path / "papers").symlink_to(ROOT / "papers")
    # The tests download nothing, and need neither ONNX nor LaTeX here.
    text = "".join(readme_blocks("sh")).replace("facebook/dinov2-small", "convnet")
    text = text.replace(".onnx", ".pt2").replace(" --pdf", "")
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    commands = [words[1:] for words in lines if words[:1] == ["clkernels"]]
    assert [main(words) for words in commands] == [0] * len(commands)
    assert f"new.png\t{label}" in capsys.readouterr().out


def test_lightning_refreshes_every_second_step_and_tracks_each():
    with ck.record_backends() as used:
        learner, _ = example("lightning_module")["trained"]()
    assert {"fisher_ascent_", "etf_loss", "multi_dot"} <= used.keys()
    assert (learner.refresh.steps, int(learner.memory.state[2])) == (150, 150 * 32)
    assert learner.tracker.state_dict()["counts"] == (100, 0)


def test_the_avalanche_plugins_take_the_steps_of_a_plain_loop():
    names = example("avalanche_plugins")
    benchmark, tasks = names["made_up_benchmark"](), []

    class Recording(names["SupervisedPlugin"]):
        def before_training_exp(self, strategy, **_):
            tasks.append(([], names["batches_of"](strategy.experience)))

        def after_update(self, strategy, **_):
            tasks[-1][0].append((strategy.mb_x, strategy.mb_y))

    def started():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 6))
        return model, {"lr": 0.2, "generator": torch.Generator().manual_seed(2)}

    theirs, options = started()
    analysis = names["TrackerPlugin"](theirs, benchmark.test_stream)
    names["train"](
        theirs, benchmark, [names["RefreshPlugin"](theirs, **options), analysis, Recording()]
    )

    ours, options = started()
    optimizer = ck.optim.Refresh(torch.optim.SGD(ours.parameters(), 0.05), ours, **options)
    tracker = ck.analysis.ForgettingTracker(ours)
    tracker.watch(optimizer)
    for (steps, whole), test in zip(tasks, benchmark.test_stream, strict=True):
        for inputs, labels in steps:

            def closure(inputs=inputs, labels=labels):
                optimizer.zero_grad()
                nn.functional.cross_entropy(ours(inputs), labels).backward()

            optimizer.step(closure)
        optimizer.update_curvature(whole)
        tracker.end_task(whole, names["batches_of"](test))
    assert relative_error(flat(theirs.parameters()), flat(ours.parameters())) < 1e-5
    assert analysis.tracker.report()["cga"] == pytest.approx(tracker.report()["cga"], rel=1e-4)
