"""The three step sizes of the stability analysis. Call `step` after each optimizer step."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class _TaskSchedule(LRScheduler):
    def __init__(self, optimizer: Optimizer) -> None:
        self.task_start = 0
        super().__init__(optimizer)

    @staticmethod
    def factor(in_task: int, overall: int) -> float:
        """What multiplies c, after so many steps of this task and of all tasks."""
        raise NotImplementedError

    def get_lr(self) -> list[Any]:
        factor = self.factor(self.last_epoch - self.task_start, self.last_epoch)
        return [lr * factor for lr in self.base_lrs]

    def next_task(self) -> None:
        """Call it between two tasks, after adding any group of parameters, such as a new head."""
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:
            self.base_lrs.append(group.setdefault("initial_lr", group["lr"]))
        self.task_start = self.last_epoch
        self.last_epoch -= 1
        self.step()


class ConstantRate(_TaskSchedule):
    """η = c, the optimizer's own learning rate."""

    @staticmethod
    def factor(in_task: int, overall: int) -> float:
        return 1.0


class IntraTaskDecay(_TaskSchedule):
    """η = c/(t + 1), where t counts the steps of the current task."""

    @staticmethod
    def factor(in_task: int, overall: int) -> float:
        return 1 / (in_task + 1)


class ContinuousDecay(_TaskSchedule):
    """η = c/(t + 1), where t counts the steps of all tasks."""

    @staticmethod
    def factor(in_task: int, overall: int) -> float:
        return 1 / (overall + 1)
