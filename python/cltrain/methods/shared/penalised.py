"""Methods whose loss has a quadratic penalty on the weights."""

from dataclasses import dataclass, field
from typing import Any

import torch

from clkernels.objective import Rates
from cltrain.config.pretrained import OFF_IN_OLDER_RUNS
from cltrain.data.tasks import Task
from cltrain.strategy.base import Strategy
from cltrain.strategy.context import StrategyContext


class Penalised(Strategy):
    """Knows each weight's highest learning rate, on which the penalty's implicit step depends."""

    @dataclass(frozen=True)
    class Options:
        stable: bool = field(default=True, metadata=OFF_IN_OLDER_RUNS)
        """Take an implicit step on the penalty where a plain one would overshoot."""

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.rates: dict[str, float] = {}
        """By the parameter's name. A run that resumes within a task has no `begin_task`."""

    def prepare_penalty(self, rates: Rates) -> None:
        """Prepares the steps of a task, at these rates."""
        raise NotImplementedError

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        if self.options.stable:
            # A group's own "lr" is wherever the last task's schedule left it.
            highest = {
                param: group.get("backbone_lr", optimizer.defaults["lr"])
                for group in optimizer.param_groups
                for param in group["params"]
            }
            self.rates = {name: highest[param] for name, param in self.model.named_parameters()}
        self._apply_rates()

    def _apply_rates(self) -> None:
        named = self.model.named_parameters()
        self.prepare_penalty({param: self.rates.get(name, 0) for name, param in named})

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self.rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A subclass loads its penalty first."""
        self.rates = state.get("rates", {})
        self._apply_rates()
