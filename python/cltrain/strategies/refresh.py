"""Refresh learning around any strategy."""

import dataclasses
from typing import Any

import torch

import clkernels as ck
from cltrain.config import Settings
from cltrain.data.tasks import Task
from cltrain.options import RefreshOptions
from cltrain.strategies.base import Loss, Step, Strategy
from cltrain.strategies.descent import Descent
from cltrain.strategies.fisher import fisher_batches


class RefreshDescent(Descent):
    def __init__(
        self, strategy: Strategy, settings: Settings, options: RefreshOptions, seed: int
    ) -> None:
        super().__init__(strategy, settings, seed)
        self.generator = torch.Generator().manual_seed(seed)
        given: dict[str, Any] = {
            name: value
            for name, value in vars(options).items()
            if value is not None and name not in ("ascent_loss", "first_task", "fisher_samples")
        }
        self.refresh = ck.optim.Refresh(
            self.optimizer,
            strategy.model,
            settings.config.refresh,
            generator=self.generator,
            **given,
        )
        self.options = dataclasses.replace(
            options,
            ascent_loss=options.ascent_loss
            or ("whole" if options.preset == "paper" else "current"),
            **vars(self.refresh.settings),
        )

    def descend(self, step: Step) -> Loss:
        if self.strategy.tasks_done + 1 < self.options.first_task:
            return super().descend(step)

        def on_new_samples() -> Loss:
            # All of the method's passes run, so that BatchNorm moves as it would without refresh.
            self.optimizer.zero_grad()
            loss = self.strategy.loss(step)
            self.strategy.label_loss.loss(step.stored.labels, loss.logits).backward()
            return loss

        whole = self.options.ascent_loss == "whole"
        return self.refresh.step(lambda: self.backward(step), None if whole else on_new_samples)

    def end_task(self, task: Task) -> None:
        most = self.options.fisher_samples
        with fisher_batches(self.strategy, task, most, self.generator) as batches:
            self.refresh.update_curvature(batches)
        super().end_task(task)

    def coverage(self) -> dict[str, dict[str, str]]:
        return super().coverage() | {"refresh": self.refresh.coverage()}
