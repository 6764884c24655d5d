"""Methods that train networks afresh, from the run's first weights."""

import copy
from typing import Any

import torch

from cltrain.strategy.base import Strategy
from cltrain.strategy.context import StrategyContext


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
