"""Neural collapse terminus (Yang et al., 2023)."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.methods.shared.etf import ETFOptions, check_width, etf_term, make_head
from cltrain.methods.shared.exemplars import HerdingStrategy
from cltrain.methods.shared.means import mean_directions
from cltrain.models.network import Outputs
from cltrain.strategy.context import StrategyContext
from cltrain.strategy.terms import LossTerm


class NCT(HerdingStrategy):
    """Neural collapse terminus: one fixed ETF.

    The features are trained toward a random ETF of all classes, with no cross-entropy.
    """

    @dataclass(frozen=True)
    class Options(ETFOptions):
        pass

    name = "nct"
    accepts = ()
    has_softmax = False
    ops = "etf_loss", "etf_classify"

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.needs_teacher |= options.distill > 0
        self.head = make_head(self, options, fixed=True)
        self.start, self.targets = self.terminus, self.terminus.clone()

    @property
    def terminus(self) -> Tensor:
        """The ETF's vertices, at which every class ends."""
        return self.head.vertices

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        classes = sum(self.context.task_sizes)
        check_width(self.head.in_features, classes)
        self.head.grow(classes - self.head.num_classes, generator=self.context.generator)
        self.start, self.targets = self.terminus, self.terminus.clone()

    def main_term(self) -> LossTerm:
        return etf_term(lambda: self.targets, self.options)

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.start = self.terminus.clone()
        if task.index > 0:  # before the first task the means say nothing of the classes
            means = mean_directions(self.features(task.train), task.train.labels, self.seen_classes)
            self.start[self.past_classes : self.seen_classes] = means[self.past_classes :]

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
        return {"etf": (self.head.state_dict(), self.start, self.targets)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        head, self.start, self.targets = state["etf"]
        self.head.load_state_dict(head)
