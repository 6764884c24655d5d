"""Progressive neural collapse (arXiv 2505.24254), as a plug-in and as a method of its own."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from cltrain import LossTerm, Plugin, Strategy, StrategyContext, Task
from cltrain.methods.shared import (
    ETFFeatures,
    ETFOptions,
    ExemplarStrategy,
    check_width,
    etf_term,
    make_head,
)


class ProNCPlugin(Plugin):
    """ProNC's terms and classifier.

    It fits an ETF to the first task, grows it for each later one, and trains toward it.
    """

    @dataclass(frozen=True)
    class Options(ETFOptions):
        features: ETFFeatures = "auto"
        etf: Literal["progressive", "fixed"] = "progressive"
        """progressive, or fixed for one random ETF of all classes."""
        classifier: Literal["etf", "linear"] = "etf"
        """etf, or linear to predict as the method would without the ETF."""

    name = "pronc"
    capture_blocker = None
    # A slow backbone's features never reach the random vertices of new classes.
    pretrained_defaults = {"classifier": "linear"}
    has_class_state = True
    ops = "etf_loss", "etf_classify"

    def __init__(self, strategy: Strategy, options: Options) -> None:
        super().__init__(strategy, options)
        self.needs_teacher |= options.distill > 0
        self.head = make_head(strategy, options, fixed=options.etf == "fixed")

    def terms(self) -> list[LossTerm]:
        return [etf_term(lambda: self.head.vertices, self.options)] if self.head.num_classes else []

    def begin_task(self, task: Task) -> None:
        if 0 < self.head.num_classes < task.new_classes.stop:
            check_width(self.head.in_features, task.new_classes.stop)
            self.head.grow(len(task.new_classes), generator=self.strategy.context.generator)

    def end_task(self, task: Task) -> None:
        if self.head.num_classes == 0:
            self.head.fit(self.strategy.features(task.train), task.train.labels)

    def classifies(self) -> bool:
        return self.options.classifier == "etf"

    def vertices(self) -> Tensor | None:
        # Just after the first task nothing has been trained toward a fitted ETF yet.
        trained = self.strategy.context.new_classes.start > 0 or self.options.etf == "fixed"
        return self.head.vertices if trained and self.classifies() else None

    def etf(self) -> Tensor:
        return self.head.vertices

    def state_dict(self) -> dict[str, Any]:
        return self.head.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state)


class ProNC(ExemplarStrategy):
    """Progressive neural collapse.

    It has the plug-in's terms, a cross-entropy on a growing head, and a class-balanced memory.
    """

    @dataclass(frozen=True)
    class Options(ProNCPlugin.Options):
        pass

    name = "pronc"
    capture_blocker = None
    accepts = ()
    grows_head = True
    ops = ProNCPlugin.ops
    pretrained_defaults = ProNCPlugin.pretrained_defaults

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.plugins.append(ProNCPlugin(self, options))
        self.network.check_can_grow(sum(context.task_sizes))

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.network.grow(task.new_classes.stop, optimizer)
