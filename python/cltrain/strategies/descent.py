"""Taking a strategy's steps with an optimizer."""

import torch
from torch import Tensor

import clkernels as ck
from cltrain.config import Settings
from cltrain.data.tasks import Task
from cltrain.strategies.base import Loss, Step, Strategy
from cltrain.strategies.fisher import fisher_batches


class Descent:
    optimizer: torch.optim.Optimizer

    def __init__(self, strategy: Strategy, settings: Settings, seed: int) -> None:
        self.strategy = strategy
        self.tracker: ck.analysis.ForgettingTracker | None = None
        self.steps = 0
        self.natural = settings.natural
        config, params = settings.config, strategy.parameters()
        if self.natural is not None:
            self.fisher_generator = torch.Generator().manual_seed(seed + 1)
            given = {name: v for name, v in vars(self.natural).items() if name != "fisher_samples"}
            self.optimizer = ck.optim.NaturalGradient(
                params,
                strategy.model,
                config.lr,
                weight_decay=config.weight_decay,
                generator=self.fisher_generator,
                **given,
            )
        elif config.optimizer == "adam":
            self.optimizer = torch.optim.Adam(params, config.lr, weight_decay=config.weight_decay)
        else:
            self.optimizer = torch.optim.SGD(
                params, config.lr, momentum=config.momentum, weight_decay=config.weight_decay
            )

    def step(self, *columns: Tensor) -> Tensor:
        """`columns` are one of `Samples.batches`."""
        step = self.strategy.draw(*columns)
        if self.tracker is not None:
            self.tracker.before_step()
        loss = self.descend(step)
        if self.tracker is not None:
            self.tracker.after_step()
        self.steps += 1
        self.strategy.record(step, loss.logits.detach())
        return loss.total.detach()

    def descend(self, step: Step) -> Loss:
        loss = self.backward(step)
        self.optimizer.step()
        return loss

    def backward(self, step: Step) -> Loss:
        self.optimizer.zero_grad()
        loss = self.strategy.loss(step)
        loss.total.backward()
        added = self.strategy.adjust_gradients(step)
        return loss if added is None else loss._replace(total=loss.total.detach() + added)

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
