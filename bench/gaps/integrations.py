"""A second task under each package's loop with EWC and replay, beside the package's own loop.

The floor trains on as many samples as ours does with those that it replays, and takes one more
pass in place of the Fisher's.
"""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import clkernels as ck
from bench.gaps import Gap, seconds_of

# The side of an image, the batch, and the steps of a task.
SIZES = {"small": (32, 16, 8), "large": (64, 48, 4)}
Fit = Callable[[TensorDataset], None]


def _under_lightning(model: nn.Module, batch: int, continual: Any, _folder: str) -> Fit:
    import lightning

    from clkernels.integrations.lightning import ContinualCallback

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, pair: list[Tensor]) -> Tensor:
            return F.cross_entropy(self.model(pair[0]), pair[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 1e-4)

    def fit(data: TensorDataset) -> None:
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        callbacks: Any = [ContinualCallback(continual)] if continual else []
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, **quiet)  # type: ignore[arg-type]
        trainer.fit(module, DataLoader(data, batch))

    module = Module()
    return fit


def _under_transformers(model: nn.Module, batch: int, continual: Any, folder: str) -> Fit:
    import transformers

    from clkernels.integrations.transformers import ContinualTrainer

    def fit(data: TensorDataset) -> None:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        samples: Any = [{"images": x, "labels": y} for x, y in zip(*data.tensors, strict=True)]
        kind: Any = ContinualTrainer if continual else transformers.Trainer
        more = {"continual": continual} if continual else {}
        trainer = kind(model, arguments, train_dataset=samples, **more)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    return fit


def _under_avalanche(model: nn.Module, batch: int, continual: Any, _folder: str) -> Fit:
    import avalanche

    from clkernels.integrations.avalanche import ContinualPlugin

    strategy = avalanche.training.Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 1e-4),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=batch,
        plugins=[ContinualPlugin(continual)] if continual else [],
        evaluator=avalanche.training.plugins.EvaluationPlugin(loggers=[]),
    )

    def fit(data: TensorDataset) -> None:
        dataset = avalanche.benchmarks.utils.as_taskaware_classification_dataset(data)
        strategy.train(avalanche.benchmarks.benchmark_from_datasets(train=[dataset]).train_stream)

    return fit


class _WithLoss(nn.Module):
    """As transformers' `Trainer` calls a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        logits = self.model(images)
        return {"logits": logits} | (
            {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        )


_LOOPS = {
    "lightning": _under_lightning,
    "transformers": _under_transformers,
    "avalanche": _under_avalanche,
}
FEATURES = list(_LOOPS)


def measure(feature: str, size: str) -> Gap:
    side, batch, steps = SIZES[size]

    def task(batches: int) -> TensorDataset:
        count = batches * batch
        return TensorDataset(torch.rand(count, 3, side, side), torch.arange(count) % 10)

    times = []
    for ours in (True, False):
        model: nn.Module = ck.nn.accelerate(torchvision.models.resnet18(num_classes=10))
        model = _WithLoss(model) if feature == "transformers" else model
        continual = ck.integrations.Continual(model, ewc=1.0, replay=200) if ours else None
        with tempfile.TemporaryDirectory() as folder:
            fit = _LOOPS[feature](model, batch, continual, folder)
            fit(task(1))
            second = task(steps if ours else 3 * steps)
            times.append(seconds_of(lambda fit=fit, second=second: fit(second)))  # type: ignore[misc]
    what = "the package's own loop over three times the samples"
    return Gap(f"ResNet-18, {steps} batches of {batch} images of {side} pixels", *times, what)  # type: ignore[call-arg, arg-type]
