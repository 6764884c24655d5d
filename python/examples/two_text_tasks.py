"""distilgpt2 learns two texts in turn under `Trainer`, with and without EWC and refresh learning.

It downloads the model. The default texts are English and German quotations, from Debian's packages
fortunes and fortunes-de.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainingArguments

from clkernels.integrations.transformers import Continual, ContinualTrainer

MODEL = "distilbert/distilgpt2"
TEXTS = Path("/usr/share/games/fortunes/literature"), Path("/usr/share/games/fortunes/de/zitate")
TOKENS = 32
REFRESH = {"lr": 0.003, "temperature": 1e-6}
METHODS: dict[str, dict[str, Any]] = {
    "fine-tuning": {},
    "EWC": {"ewc": 300},
    "refresh": {"refresh": REFRESH},
    "EWC and refresh": {"ewc": 300, "refresh": REFRESH},
}


class Task(NamedTuple):
    """Two data sets of samples with `input_ids` and `labels`."""

    train: Any
    test: Any


def task_of(ids: Tensor, train: int, test: int = 32) -> Task:
    """So many sequences, cut from random places of a text without overlap."""
    rows = ids.unfold(0, TOKENS, TOKENS)
    if len(rows) < train + test:
        raise ValueError(f"the text has {len(rows)} sequences, but {train + test} are needed")
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    samples = [{"input_ids": row, "labels": row} for row in rows[: test + train]]
    return Task(samples[test:], samples[:test])


def learn_in_turn(model: Any, tasks: list[Task], seed: int = 0, **method: Any) -> list[list[float]]:
    """After each task, the test loss per token of every task so far."""
    continual = Continual(model, likelihood="next-token", max_batches=8, seed=seed, **method)
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=4,
            learning_rate=1e-4,
            warmup_steps=8,
            save_strategy="no",
            disable_tqdm=True,
            seed=seed,
        )
        for number, task in enumerate(tasks):
            trainer = ContinualTrainer(
                model, arguments, train_dataset=task.train, continual=continual
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
            losses.append(
                [trainer.evaluate(seen.test)["eval_loss"] for seen in tasks[: number + 1]]
            )
    return losses


def pretrained() -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    model.get_input_embeddings().requires_grad_(False)  # nearly half of the weights
    model.loss_type = "ForCausalLM"  # or `Trainer` counts each first token as a target
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, nargs=2, default=TEXTS, help="two UTF-8 files")
    parser.add_argument("--sequences", type=int, default=128, help="to train on, from each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    texts = (" ".join(path.read_text("utf-8").split()) for path in options.texts)
    encoded = (tokenizer(text, verbose=False)["input_ids"] for text in texts)
    tasks = [task_of(torch.tensor(ids), options.sequences) for ids in encoded]
    print(f"{'Test loss':16} first text: learned, at the end, forgetting | second text")
    for name, method in METHODS.items():
        (learned,), (kept, second) = learn_in_turn(pretrained(), tasks, options.seed, **method)
        print(f"{name:16} {learned:19.3f} {kept:11.3f} {kept - learned:11.3f} | {second:.3f}")


if __name__ == "__main__":
    main()
