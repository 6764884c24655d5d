"""Refresh learning around any strategy."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

import clkernels as ck
from cltrain.config import Config
from cltrain.data.tasks import Task
from cltrain.errors import DivergedError
from cltrain.options import RefreshOptions
from cltrain.strategies.base import Loss, Step, Strategy
from cltrain.strategies.descent import Descent

# Fixed, so that no batch-size option changes the rounding of the estimate.
_FISHER_BATCH = 64


class RefreshDescent(Descent):
    def __init__(
        self, strategy: Strategy, config: Config, options: RefreshOptions, seed: int
    ) -> None:
        super().__init__(strategy, config)
        self.generator = torch.Generator().manual_seed(seed)
        self.tasks_done = 0
        given: dict[str, Any] = {
            name: value
            for name, value in vars(options).items()
            if value is not None and name not in ("ascent_loss", "first_task", "fisher_samples")
        }
        self.refresh = ck.optim.Refresh(
            self.optimizer, strategy.model, config.refresh, generator=self.generator, **given
        )
        self.options = dataclasses.replace(
            options,
            ascent_loss=options.ascent_loss
            or ("whole" if options.preset == "paper" else "current"),
            **vars(self.refresh.settings),
        )

    def descend(self, step: Step) -> Loss:
        if self.tasks_done + 1 < self.options.first_task:
            return super().descend(step)

        def on_new_samples() -> Loss:
            # All of the method's passes run, so that BatchNorm moves as it would without refresh.
            self.optimizer.zero_grad()
            loss = self.strategy.loss(step)
            F.cross_entropy(loss.logits, step.stored.labels).backward()
            return loss

        whole = self.options.ascent_loss == "whole"
        return self.refresh.step(lambda: self.backward(step), None if whole else on_new_samples)

    def end_task(self, task: Task) -> None:
        samples = task.train
        if self.options.fisher_samples is not None:
            rows = torch.randperm(len(samples), generator=self.generator)
            samples = samples[rows[: self.options.fisher_samples]]
        plain = self.strategy.transform.plain
        try:
            self.refresh.update_curvature((plain(x), y) for x, y in samples.batches(_FISHER_BATCH))
        except FloatingPointError as error:
            raise DivergedError(f"after task {task.index + 1}, {error}. Lower --lr") from error
        self.tasks_done += 1
        super().end_task(task)
