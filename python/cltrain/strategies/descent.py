"""Taking a strategy's steps with an optimizer."""

import torch
from torch import Tensor

from cltrain.config import Config
from cltrain.data.tasks import Task
from cltrain.strategies.base import Loss, Step, Strategy


class Descent:
    optimizer: torch.optim.Optimizer

    def __init__(self, strategy: Strategy, config: Config) -> None:
        self.strategy = strategy
        params = strategy.parameters()
        if config.optimizer == "adam":
            self.optimizer = torch.optim.Adam(params, config.lr, weight_decay=config.weight_decay)
        else:
            self.optimizer = torch.optim.SGD(
                params, config.lr, momentum=config.momentum, weight_decay=config.weight_decay
            )

    def step(self, *columns: Tensor) -> Tensor:
        """`columns` are one of `Samples.batches`."""
        step = self.strategy.draw(*columns)
        loss = self.descend(step)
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
        return loss

    def end_task(self, task: Task) -> None:
        self.strategy.end_task(task)
