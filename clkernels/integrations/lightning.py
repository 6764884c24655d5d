"""Continual learning under Lightning's `Trainer`."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from clkernels.curvature.batches import Batches, cloned
from clkernels.integrations.continual import Continual
from clkernels.optim.refresh import Refresh

__all__ = ["Continual", "ContinualCallback"]


class ContinualCallback(Callback):
    """Makes each call of `fit` one task.

    It works after a step's last backward pass, which is before any precision plug-in unscales the
    gradients and before they are clipped.

    Args:
        continual: the same object for every task.
        test: the task's test batches, which only the tracker needs.
    """

    def __init__(self, continual: Continual, test: Batches | None = None) -> None:
        if continual.tracker is not None and test is None:
            raise ValueError("the tracker needs the task's test batches: give test=")
        self.continual, self.test = continual, test
        self._batches: list[Any] = []
        self._index = 0
        self._incomplete = False
        """Whether `.grad` holds gradients of this step that have yet to be completed."""
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.continual.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # the model is not on its device yet

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _refuse_unsupported(trainer, pl_module, self.continual)
        if self._loaded is not None:
            self.continual.load_state_dict(self._loaded)
            self._loaded = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.train_dataloader, Mapping | list | tuple):
            raise ValueError("a task's Fisher and memory come from one loader: give fit only one")
        group = torch.distributed.group.WORLD if trainer.world_size > 1 else None
        self.continual.begin_task(trainer.train_dataloader or (), group)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._batches, self._incomplete = [], False
        self._batches.append(cloned(batch))  # `training_step` may change it
        self._index = batch_idx

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.continual.repeating:
            return
        self._incomplete, done = True, self._index + 1
        last = trainer.is_last_batch or done == trainer.num_training_batches
        if last or done % trainer.accumulate_grad_batches == 0:
            self._complete(trainer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        if self._incomplete:  # `training_step` has skipped the step's last micro-batch
            self._complete(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def read(loader: Any) -> Iterator[Any]:
            for batch in loader:
                batch = trainer.precision_plugin.convert_input(batch)
                yield trainer.strategy.batch_to_device(pl_module._on_before_batch_transfer(batch))

        self._batches = []
        if self.continual.task_steps:
            self.continual.end_task(lambda: read(trainer.train_dataloader), lambda: read(self.test))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning skips training, and its hooks, if it resumes from a task's very last step.
        if self.continual.task_steps:
            device = pl_module.device
            pl_module.to(trainer.strategy.root_device)
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)
            pl_module.to(device)

    def _complete(self, trainer: Trainer, module: LightningModule) -> None:
        strategy, (optimizer,) = trainer.strategy, trainer.optimizers
        no_sync = getattr(strategy, "block_backward_sync", contextlib.nullcontext)
        arguments = min(2, len(inspect.signature(module.training_step).parameters))

        def backward(batches: Sequence[Any], _replayed: bool) -> None:
            for index, batch in enumerate(batches, self._index + 1 - len(batches)):
                with contextlib.nullcontext() if index == self._index else no_sync():
                    output = strategy.training_step(*(batch, index)[:arguments])
                    loss = output["loss"] if isinstance(output, Mapping) else output
                    if loss is not None:
                        strategy.backward(loss / trainer.accumulate_grad_batches, optimizer)

        self._incomplete, scaler = False, getattr(trainer.precision_plugin, "scaler", None)
        with _without_logging(module), torch.enable_grad():
            self.continual.complete_gradients(optimizer, self._batches, backward, scaler)


@contextlib.contextmanager
def _without_logging(module: LightningModule) -> Iterator[None]:
    """What is logged should be of the task's own batches, at the original weights."""
    vars(module)["log"] = lambda *_, **__: None
    try:
        yield
    finally:
        del vars(module)["log"]


def _refuse_unsupported(trainer: Trainer, module: LightningModule, continual: Continual) -> None:
    strategy = trainer.strategy
    whole = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not whole or isinstance(strategy, DeepSpeedStrategy):
        raise ValueError("clkernels needs whole parameters: use one device, or strategy='ddp'")
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise ValueError("spawned ranks would lose the Fisher when fit ends: use strategy='ddp'")
    if not any(part is continual.model for part in module.modules()):
        raise ValueError("Continual's model must be the LightningModule, or a part of it")
    if not module.automatic_optimization:
        raise ValueError(
            "the callback needs automatic optimization: with manual optimization, call Refresh and "
            "WeightPenalty in training_step"
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise ValueError("the callback must see the batches: let training_step take a batch")
    if any(isinstance(optimizer, Refresh) for optimizer in trainer.optimizers):
        raise ValueError("configure a plain optimizer, and give Continual refresh=True")
