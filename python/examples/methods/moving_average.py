"""A moving average that predicts: clkernels run --method moving_average:Averaged"""

from typing import Any

import torch

import cltrain


class Averaged(cltrain.methods.ExperienceReplay):
    """Experience replay that predicts by a moving average of its weights and statistics."""

    capture_blocker = None

    def __init__(self, context: cltrain.StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.average = self.network.frozen_copy()

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        self.average.grow(sum(self.context.task_sizes), optimizer)

    def forward(self, batch: cltrain.Batch) -> cltrain.Outputs:
        return (self.network if self.training else self.average)(batch.inputs)

    @torch.no_grad()
    def record(self, step: cltrain.Step, logits: torch.Tensor) -> None:
        super().record(step, logits)
        weights = self.model.state_dict()
        for name, slow in self.average.model.state_dict().items():
            if slow.is_floating_point():
                slow.lerp_(weights[name], 0.2)
