"""Continual learning under Lightning's `Trainer`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from clkernels.analysis.preserve_state import own_randomness
from clkernels.curvature.batches import Batches, cloned
from clkernels.integrations.continual import Continual
from clkernels.integrations.lightning_fit import Fit, replaced
from clkernels.optim.refresh import Refresh

__all__ = ["Continual", "ContinualCallback"]


class ContinualCallback(Callback):
    """Makes each call of `fit` one task. `test`, `validate` and `predict` change nothing.

    It works after a step's last backward pass, which is before any precision plug-in unscales the
    gradients and before they are clipped.

    Args:
        continual: the same object for every task.
        test: the task's test batches, for its scores and for the tracker.
        task: the task's number from 0, where its data does not tell it from the others.
    """

    def __init__(
        self, continual: Continual, test: Batches | None = None, *, task: int | None = None
    ) -> None:
        if continual.tracker is not None and test is None:
            raise ValueError("the tracker needs the task's test batches: give test=")
        self.continual, self.test, self.task = continual, test, task
        self._fit: Fit | None = None
        self._undo = contextlib.ExitStack()
        """Takes back what `setup` has changed."""
        self._ended: dict[str, Any] = {}
        """What checkpoints hold of the last fit, once it is over."""
        self._batch: tuple[int, Any] = (0, None)
        self._batches: dict[int, Any] = {}
        """By index, the step's micro-batches whose gradients have yet to be completed."""
        self._is_busy = False

    def state_dict(self) -> dict[str, Any]:
        fit = self._ended if self._fit is None else self._fit.state()
        return self.continual.state_dict() | {"lightning": fit}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_busy:  # `fit` has taken what it needs, and the other calls need nothing.
            self.continual.load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_busy = True
        if stage == "fit":
            _refuse_unsupported(trainer, pl_module)
            self._fit = Fit(trainer, self.continual, self.test, self.task, self.state_key)
            self._fit.attach(self._undo)
            return
        self._undo.enter_context(own_randomness())
        if self.continual.tasks:
            keep = functools.partial(self._keep_weights, pl_module)
            self._undo.enter_context(replaced(trainer.strategy, "load_checkpoint", keep))

    def _keep_weights(
        self, module: LightningModule, load: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The checkpoint may be from before the last task, which its weights would undo."""
        weights = {name: part.to("cpu", copy=True) for name, part in _tensors(module).items()}

        @torch.inference_mode()
        def restore() -> None:
            for name, part in _tensors(module).items():
                part.copy_(weights[name])

        self._undo.callback(restore)
        return load(*args, **kwargs)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        self._finish()

    def _finish(self) -> None:
        if self._fit is not None:
            self._ended = self._fit.last_state()
        self._fit, self._is_busy, self._batch, self._batches = None, False, (0, None), {}
        self._undo.close()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(isinstance(optimizer, Refresh) for optimizer in trainer.optimizers):
            raise ValueError("configure a plain optimizer, and give Continual refresh=True")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.train_dataloader, Mapping | list | tuple):
            raise ValueError("a task's Fisher and memory come from one loader: give fit only one")
        assert self._fit is not None
        self._fit.begin()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._batch = batch_idx, cloned(batch)  # `training_step` may change it
        assert self._fit is not None
        self._fit.position.is_within_step = True

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.continual.repeating:
            self._batches.update([self._batch])
            if self._ends_step(trainer):
                self._complete(trainer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        if self._batches:  # `training_step` has skipped the step's last micro-batch
            self._complete(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        assert self._fit is not None
        self._fit.position.end_batch(ends_step=self._ends_step(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._fit
        assert fit is not None

        def last(original: Callable[[], None]) -> None:
            hook.close()  # A checkpoint may pickle the module.
            original()
            fit.end()

        # Any callback may still change the weights, and the module's hook comes after them all.
        hook = self._undo.enter_context(contextlib.ExitStack())
        hook.enter_context(replaced(pl_module, "on_fit_end", last))

    def _ends_step(self, trainer: Trainer) -> bool:
        done = self._batch[0] + 1
        last = trainer.is_last_batch or done == trainer.num_training_batches
        return last or done % trainer.accumulate_grad_batches == 0

    def _complete(self, trainer: Trainer, module: LightningModule) -> None:
        strategy, (optimizer,) = trainer.strategy, trainer.optimizers
        no_sync = getattr(strategy, "block_backward_sync", contextlib.nullcontext)
        arguments = min(2, len(inspect.signature(module.training_step).parameters))
        own, self._batches = self._batches, {}

        def backward(batches: Sequence[Any], _replayed: bool) -> None:
            for index, batch in zip(own, batches, strict=True):
                with contextlib.nullcontext() if index == max(own) else no_sync():
                    output = strategy.training_step(*(batch, index)[:arguments])
                    loss = output["loss"] if isinstance(output, Mapping) else output
                    if loss is not None:
                        strategy.backward(loss / trainer.accumulate_grad_batches, optimizer)

        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # What is logged should be of the task's own batches, at the original weights.
        with replaced(module, "log", lambda *_, **__: None), torch.enable_grad():
            self.continual.complete_gradients(optimizer, list(own.values()), backward, scaler)


def _tensors(module: LightningModule) -> dict[str, torch.Tensor]:
    return {name: part for name, part in module.state_dict().items() if torch.is_tensor(part)}


def _refuse_unsupported(trainer: Trainer, module: LightningModule) -> None:
    strategy = trainer.strategy
    whole = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not whole or isinstance(strategy, DeepSpeedStrategy):
        raise ValueError("clkernels needs whole parameters: use one device, or strategy='ddp'")
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise ValueError("spawned ranks would lose the Fisher when fit ends: use strategy='ddp'")
    if not module.automatic_optimization:
        raise ValueError(
            "the callback needs automatic optimization: with manual optimization, call Refresh and "
            "WeightPenalty in training_step"
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise ValueError("the callback must see the batches: let training_step take a batch")
