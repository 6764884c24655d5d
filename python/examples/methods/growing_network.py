"""A network that grows: clkernels run --method growing_network:Growing"""

import copy
from typing import Any

import torch
from torch import nn

import clkernels
import cltrain


class Growing(cltrain.Strategy):
    """A copy of the network for each task, under one head that reads all their features."""

    stores = True
    capture_blocker = None

    def __init__(self, context: cltrain.StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.branches: list[cltrain.Network] = []
        self.heads: list[nn.Linear] = []

    def build_for_task(self) -> None:
        self.branches.append(copy.deepcopy([self.network, *self.branches][-1]))
        for earlier in [self.network, *self.branches[:-1]]:
            earlier.model.requires_grad_(False)
        self.branches[-1].model.requires_grad_(True)
        self.heads.append(nn.Linear(self.network.feature_width(), sum(self.context.task_sizes)))

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        for head in self.heads:
            clkernels.nn.grow_linear(head, sum(self.context.task_sizes), optimizer)

    def forward(self, batch: cltrain.Batch) -> cltrain.Outputs:
        features = [branch(batch.inputs).features for branch in self.branches]
        logits = [head(part) for head, part in zip(self.heads, features, strict=True)]
        return cltrain.Outputs(torch.stack(logits).sum(0), torch.cat(features, 1))

    def main_term(self) -> cltrain.LossTerm:
        return cltrain.from_targets(self.label_loss, self.memory.joined)

    def reported_figures(self) -> dict[str, int]:
        return {"width": len(self.branches) * self.network.feature_width()}
