"""Progressive Neural Collapse (arXiv 2505.24254), as a plug-in and as a method of its own."""

from typing import Any

import torch
from torch import Tensor

from cltrain.config.options import ProNCOptions
from cltrain.data.tasks import Task
from cltrain.methods.shared.etf import ETFTerm, check_width, make_head
from cltrain.methods.shared.exemplars import ExemplarStrategy
from cltrain.strategy.base import Plugin, Setting, Strategy
from cltrain.strategy.terms import Term


class ProNCPlugin(Plugin):
    """Fits an ETF to the first task, grows it for each later one, and trains toward it."""

    options: ProNCOptions

    def __init__(self, strategy: Strategy, options: ProNCOptions) -> None:
        super().__init__(strategy, options)
        self.head = make_head(strategy, options, fixed=options.etf == "fixed")

    def terms(self) -> list[Term]:
        return [ETFTerm(lambda: self.head.vertices, self.options)] if self.head.num_classes else []

    def begin_task(self, task: Task) -> None:
        if 0 < self.head.num_classes < task.classes.stop:
            check_width(self.head.in_features, task.classes.stop)
            self.head.grow(len(task.classes), generator=self.strategy.setting.generator)

    def end_task(self, task: Task) -> None:
        if self.head.num_classes == 0:
            self.head.fit(self.strategy.features(task.train), task.train.labels)

    def vertices(self) -> Tensor | None:
        # Just after the first task nothing has been trained toward a fitted ETF yet.
        trained = self.strategy.classes.start > 0 or self.options.etf == "fixed"
        return self.head.vertices if trained and self.options.classifier == "etf" else None

    def etf(self) -> Tensor:
        return self.head.vertices

    def state_dict(self) -> dict[str, Any]:
        return self.head.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state)


class ProNC(ExemplarStrategy):
    """Cross-entropy on a growing linear head, the plug-in's terms, and a class-balanced buffer."""

    def __init__(self, setting: Setting, options: ProNCOptions) -> None:
        super().__init__(setting, options)
        self.plugins.append(ProNCPlugin(self, options))
        self.network.check_can_grow(sum(setting.task_sizes))

    def outputs_needed(self) -> int:
        return self.past_classes

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.network.grow(task.classes.stop, optimizer)
        super().begin_task(task, optimizer)
