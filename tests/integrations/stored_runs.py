"""Small runs of two tasks. As a module it stores them, for the tests to keep as old examples."""

import contextlib
import pickle
import shutil
import sys
from pathlib import Path

import lightning
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from clkernels.integrations import Continual
from clkernels.integrations.lightning import ContinualCallback
from clkernels.integrations.transformers import ContinualTrainer


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def _continual(model, **options):
    refresh = {"lr": 0.01, "fisher_kind": "empirical"}
    methods = {"ewc": 0.5, "refresh": refresh, "replay": 8, "track": 8}
    return Continual(model, fisher_kind="empirical", **methods, **options)


def classifier():
    """The first task repeats one sample, so whichever is replayed is known."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    first = TensorDataset(torch.randn(1, 3).repeat(4, 1), torch.zeros(4, dtype=torch.long))
    return _continual(model), [first, TensorDataset(torch.randn(4, 3), torch.arange(4) % 2)]


def fit(continual, task, callbacks=(), path=None):
    loader = DataLoader(task, 2)
    callbacks = [ContinualCallback(continual, loader), *callbacks]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, barebones=True, callbacks=callbacks
    )
    trainer.fit(Module(continual.model), loader, ckpt_path=path)


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=7, num_hidden_layers=1, **sizes)
    tasks = [torch.randint(7, (1, 4)).repeat(4, 1), torch.randint(7, (4, 4))]
    model = transformers.LlamaForCausalLM(config)
    tasks = [[{"input_ids": row, "labels": row} for row in task] for task in tasks]
    return _continual(model, likelihood="next-token"), tasks


def train(continual, task, folder, path=None):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.1,
        save_steps=2,
        disable_tqdm=True,
        use_cpu=True,
    )
    data = {"train_dataset": task, "eval_dataset": task}
    ContinualTrainer(continual.model, arguments, **data, continual=continual).train(path)


class _Saver(lightning.Callback):
    def on_train_epoch_end(self, trainer, _module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint("lightning.ckpt")


def main(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        continual, tasks = classifier()
        fit(continual, tasks[0])
        Path("continual.pickle").write_bytes(pickle.dumps(continual))
        torch.save((continual.model.state_dict(), continual.state_dict()), "between_tasks.pt")
        fit(continual, tasks[1], [_Saver()])
        final = {"lightning": continual.model.state_dict()}
        continual, tasks = language_model()
        for task in tasks:
            train(continual, task, ".")
        shutil.rmtree("checkpoint-4")
        Path("checkpoint-2/training_args.bin").unlink()  # it holds paths of the machine
        torch.save(final | {"transformers": continual.model.state_dict()}, "final_weights.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
