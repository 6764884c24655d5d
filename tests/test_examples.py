import importlib.util
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

import clkernels as ck
from cltrain.cli import main
from tests.cltrain.experiments import as_folders, patterns
from tests.cltrain.tiny_texts import labelled, save_encoder, save_table

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "python" / "examples"
NEEDS = {
    "intents_in_turn": "peft",
    "two_text_tasks": "transformers",
}
# These download their models, so tests of their own give them small ones.
OFFLINE = sorted({path.stem for path in EXAMPLES.glob("*.py")} - NEEDS.keys())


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


def test_the_intents_example_makes_a_table_in_which_replay_forgets_less(tmp_path):
    names = example("intents_in_turn")
    from transformers import LlamaConfig, LlamaForCausalLM, default_data_collator

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=6, num_hidden_layers=1, initializer_range=0.3, **sizes)
    tasks = [[{"input_ids": [n, n + 2], "labels": [-100, n + 2]}] * 80 for n in (1, 2)]
    tasks, forgetting = [(task, task[:2]) for task in tasks], {}
    for name in ("finetune", "replay"):
        torch.manual_seed(0)
        method = names["METHODS"][name] | {"out": tmp_path / name}
        model = LlamaForCausalLM(config)
        continual = names["learn_in_turn"](model, tasks, default_data_collator, 0, **method)
        forgetting[name] = continual.report()["loss"]["forgetting"]
    assert forgetting["replay"] < forgetting["finetune"] / 2
    assert main(["report", str(tmp_path)]) == 0
    assert f"{forgetting['replay']:z.3f}" in (tmp_path / "report" / "table.md").read_text()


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
    save_table(tmp_path / "intents.csv", labelled())
    save_encoder(tmp_path / "encoder")
    (tmp_path / "papers").symlink_to(ROOT / "papers")
    # The tests download nothing, and need neither ONNX nor LaTeX here.
    text = "".join(readme_blocks("sh")).replace(
        "--dataset photos", "--dataset photos --model convnet"
    )
    text = text.replace("--dataset intents.csv", "--dataset intents.csv --model encoder")
    text = text.replace(".onnx", ".pt2").replace(" --pdf", "").replace("&&", "\n")
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    commands = [words[1:] for words in lines if words[:1] == ["clkernels"]]
    assert commands[0] == ["run"]
    assert [main(words) for words in commands] == [0] * len(commands)
    printed = capsys.readouterr().out
    assert f"new.png\t{label}" in printed
    assert "my card has not arrived\tcard" in printed
