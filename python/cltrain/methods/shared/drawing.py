"""Methods whose steps draw random numbers of their own."""

from typing import Any

import torch

from cltrain.data.generators import generator_state, restore_generator
from cltrain.strategy.base import Strategy, StrategyContext


class DrawsOnDevice(Strategy):
    """Has a generator on the run's device, whose state CUDA graphs and checkpoints keep."""

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.draws = torch.Generator(self.device).manual_seed(context.generator.initial_seed())

    def generators(self) -> list[torch.Generator]:
        return [self.draws]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"draws": generator_state(self.draws)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        restore_generator(self.draws, state["draws"])
