"""Training beside the run's own: fitting a head between tasks, and starting a network afresh."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cltrain.strategy.base import Strategy, StrategyContext


def cosine_decay(step: int, steps: int) -> float:
    """The learning rate's factor: from 1 at the first step toward 0 after the last."""
    return 0.5 + 0.5 * math.cos(math.pi * (step / steps))


def fit(
    optimizer: torch.optim.Optimizer,
    loss: Callable[[], Tensor],
    steps: int,
    decay: Callable[[int, int], float] = cosine_decay,
) -> None:
    """Takes so many steps on `loss`, which draws its own batch, and leaves no gradient behind."""
    (group,) = optimizer.param_groups
    params, rate = group["params"], group["lr"]
    with torch.enable_grad():
        for step in range(steps):
            group["lr"] = rate * decay(step, steps)
            for param, grad in zip(
                params, torch.autograd.grad(loss(), params, allow_unused=True), strict=True
            ):
                param.grad = grad
            optimizer.step()
    optimizer.zero_grad()


def constant(_step: int, _steps: int) -> float:
    """The decay that leaves the learning rate as it is."""
    return 1.0


def balanced_rows(labels: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Rows drawn with replacement, so that every class among the CPU's `labels` is as likely."""
    weights = 1 / labels.bincount()[labels].double()
    return torch.multinomial(weights, count, replacement=True, generator=generator)


class KeepsFirstWeights(Strategy):
    """Keeps the model's state from before any training, with the rows that its head gains."""

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.first_weights = copy.deepcopy(self.model.state_dict())

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        for name, now in self.model.state_dict().items():
            if (
                isinstance(now, torch.Tensor)
                and now.shape != (old := self.first_weights[name]).shape
            ):
                self.first_weights[name] = torch.cat([old, now[len(old) :]])

    def restart(self, optimizer: torch.optim.Optimizer) -> None:
        """Takes the model and the optimizer back to where the run began."""
        self.model.load_state_dict(self.first_weights)
        optimizer.state.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"first_weights": self.first_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_weights = state["first_weights"]
