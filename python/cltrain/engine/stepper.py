"""Taking a strategy's steps with an optimizer."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from cltrain.config.settings import Settings
from cltrain.data.tasks import Task
from cltrain.distributed import Pass, Ranks
from cltrain.engine import optimizers
from cltrain.strategy.base import Strategy
from cltrain.strategy.fisher import fisher_batches
from cltrain.strategy.step import Loss, Step


class Descent:
    def __init__(self, strategy: Strategy, settings: Settings, seed: int) -> None:
        self.strategy = strategy
        self.tracker: ck.analysis.ForgettingTracker | None = None
        self.steps = 0
        self.natural = settings.natural
        self.fisher_generator = torch.Generator().manual_seed(seed + 1)
        self.optimizer = optimizers.build(strategy, settings, self.fisher_generator)
        self.scaler = None
        if settings.config.precision == "fp16":
            self.scaler = torch.amp.GradScaler(strategy.device.type)
        self._averaging: Callable[[Pass], Tensor] = Ranks().averaging([])

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Around one task's steps: between tasks, parameters may grow."""
        optimizers.start_momentum(self.optimizer)
        alone = self._averaging
        self._averaging = self.strategy.ranks.averaging(self.strategy.parameters())
        try:
            yield
        finally:
            self._averaging = alone
            self.zero_grad()

    def step(self, *columns: Tensor) -> Tensor:
        """`columns` are one of `Samples.batches`."""
        loss = self.device_step(*columns)
        self.steps += 1
        return loss

    def device_step(self, *columns: Tensor) -> Tensor:
        """All of a step that a graph can replay."""
        step = self.strategy.draw(*columns)
        if self.tracker is not None:
            self.tracker.before_step()
        loss = self.descend(step)
        if self.tracker is not None:
            self.tracker.after_step()
        self.strategy.record(step, loss.logits)
        return loss.total.detach()

    def phase(self) -> Hashable:
        """Within a task, steps of one phase and one batch size launch the same kernels."""
        return self.strategy.phase()

    def descend(self, step: Step) -> Loss:
        loss = self.backward(step)
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return loss

    def backward(self, step: Step) -> Loss:
        loss = self.differentiate(step, lambda loss: loss.total)
        scale = 1.0 if self.scaler is None else self.scaler.scale(loss.logits.new_ones(()))
        added = self.strategy.adjust_gradients(step, scale)
        return loss if added is None else loss._replace(total=loss.total.detach() + added)

    def differentiate(self, step: Step, part: Callable[[Loss], Tensor]) -> Loss:
        """Leaves in `.grad` the gradient of that part of the strategy's loss, maybe scaled."""
        self.zero_grad()
        losses = []

        def compute() -> Tensor:
            losses.append(self.strategy.loss(step))
            return part(losses[0])

        value = self._averaging(compute)
        (value if self.scaler is None else self.scaler.scale(value)).backward()
        return losses[0]

    def zero_grad(self) -> None:
        """In a tenth of the time that the optimizer's own takes."""
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                param.grad = None

    def end_task(self, task: Task) -> None:
        if self.natural is not None and isinstance(self.optimizer, ck.optim.NaturalGradient):
            most = self.natural.fisher_samples
            with fisher_batches(self.strategy, task, most, self.fisher_generator) as batches:
                self.optimizer.update_curvature(batches)
        self.strategy.end_task(task)

    def coverage(self) -> dict[str, dict[str, str]]:
        """For each part that measures curvature, the kind that each parameter has."""
        natural = isinstance(self.optimizer, ck.optim.NaturalGradient) and self.optimizer.coverage()
        parts = {"method": self.strategy.coverage(), "natural": natural}
        return {part: kinds for part, kinds in parts.items() if kinds}

    @property
    def outermost(self) -> torch.optim.Optimizer:
        return self.optimizer

    def state_dict(self) -> dict[str, Any]:
        """With the model's and the strategy's."""
        return {
            "model": self.strategy.model.state_dict(),
            "strategy": self.strategy.state_dict(),
            "optimizer": optimizers.state_of(self.outermost),
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "steps": self.steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strategy.network.load(state["model"])
        self.strategy.load_state_dict(state["strategy"])
        optimizers.load_state(self.outermost, state["optimizer"])
        if self.scaler is not None:
            self.scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]

    def agree(self) -> None:
        """Takes the first rank's state. What each derived by itself may differ by rounding."""
        if (ranks := self.strategy.ranks).count > 1:
            self.load_state_dict(ranks.first(self.state_dict(), self.strategy.device))
