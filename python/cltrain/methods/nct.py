from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.config.options import ETFOptions
from cltrain.data.tasks import Task
from cltrain.methods.shared.etf import ETFTerm, check_width, make_head
from cltrain.methods.shared.exemplars import HerdingStrategy
from cltrain.methods.shared.means import mean_directions
from cltrain.models.network import Outputs
from cltrain.strategy.base import Setting
from cltrain.strategy.terms import Term


class NCT(HerdingStrategy):
    """Neural Collapse Terminus (Yang et al., 2023): one random ETF, and no cross-entropy."""

    def __init__(self, setting: Setting, options: ETFOptions) -> None:
        super().__init__(setting, options)
        self.head = make_head(self, options, fixed=True)
        self.start, self.targets = self.terminus, self.terminus.clone()

    @property
    def terminus(self) -> Tensor:
        return self.head.vertices

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        check_width(self.head.in_features, sum(sizes))
        super().make_room(sizes, tasks, optimizer)
        self.head.grow(sum(sizes) - self.head.num_classes, generator=self.setting.generator)
        self.start, self.targets = self.terminus, self.terminus.clone()

    def main_term(self) -> Term:
        return ETFTerm(lambda: self.targets, self.options)

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.start = self.terminus.clone()
        if task.index > 0:  # before the first task the means say nothing of the classes
            means = mean_directions(self.features(task.train), task.train.labels, task.classes)
            self.start[task.classes.start : task.classes.stop] = means
        super().begin_task(task, optimizer)

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        """A new class's target moves from its mean, and is at its vertex in the last epoch."""
        # In place, where a captured step reads them.
        self.targets.copy_(F.normalize(self.start.lerp(self.terminus, (epoch + 1) / epochs)))

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return ck.etf_loss(outputs.features, self.terminus, labels)

    def vertices(self) -> Tensor:
        return self.terminus

    def etf(self) -> Tensor:
        return self.terminus

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"etf": (self.head.state_dict(), self.start, self.targets)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        head, self.start, self.targets = state["etf"]
        self.head.load_state_dict(head)
