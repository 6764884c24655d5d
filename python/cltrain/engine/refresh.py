"""Refresh learning around any strategy."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch

import clkernels as ck
from cltrain.config.options import RefreshOptions
from cltrain.config.settings import Settings
from cltrain.data.tasks import Task
from cltrain.engine.objective import Loss, Objective
from cltrain.engine.stepper import Stepper
from cltrain.strategy.fisher import fisher_batches
from cltrain.strategy.step import Step


class RefreshStepper(Stepper):
    """A `Stepper` whose steps unlearn the batch before they learn it."""

    def __init__(
        self, objective: Objective, settings: Settings, options: RefreshOptions, seed: int
    ) -> None:
        super().__init__(objective, settings, seed)
        strategy = objective.strategy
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
            scaler=self.scaler,
            generator=self.generator,
            group=strategy.ranks.group,
            **given,
        )
        self.plain_steps = 0
        """The steps of the tasks before the first one that refreshes."""
        self.options = dataclasses.replace(
            options,
            ascent_loss=options.ascent_loss
            or ("whole" if options.preset == "paper" else "current"),
            **vars(self.refresh.settings),
        )

    @property
    def outermost(self) -> torch.optim.Optimizer:
        return self.refresh

    @property
    def has_begun(self) -> bool:
        return self.strategy.tasks_done + 1 >= self.options.first_task

    def graph_key(self) -> Hashable:
        due = (self.steps - self.plain_steps) % self.refresh.settings.interval == 0
        return super().graph_key(), self.has_begun and due

    def descend(self, step: Step) -> Loss:
        if not self.has_begun:
            return super().descend(step)

        def on_new_samples() -> Loss:
            # All of the method's passes run, so that BatchNorm moves as it would without refresh.
            return self.differentiate(
                step, lambda loss: self.objective.new_samples_loss(step, loss.logits)
            )

        whole = self.options.ascent_loss == "whole"
        self.refresh.steps = self.steps - self.plain_steps  # it does not count a graph's replays
        return self.refresh.step(lambda: self.backward(step), None if whole else on_new_samples)

    def end_task(self, task: Task) -> None:
        if not self.has_begun:
            self.plain_steps = self.steps
        most = self.options.fisher_samples
        with fisher_batches(self.strategy, task, most, self.generator) as batches:
            self.refresh.update_curvature(batches)
        super().end_task(task)

    def coverage(self) -> dict[str, dict[str, str]]:
        return super().coverage() | {"refresh": self.refresh.coverage()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"plain_steps": self.plain_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.plain_steps = state["plain_steps"]
