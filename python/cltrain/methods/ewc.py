from typing import Any

from torch import Tensor

import clkernels as ck
from cltrain.config.options import EWCOptions
from cltrain.data.tasks import Task
from cltrain.strategy.base import Setting, Strategy
from cltrain.strategy.fisher import fisher_batches
from cltrain.strategy.step import Step


class OnlineEWC(Strategy):
    """Online EWC (Schwarz et al., 2018): hold each weight by its Fisher on the past tasks."""

    options: EWCOptions

    def __init__(self, setting: Setting, options: EWCOptions) -> None:
        super().__init__(setting, options)
        self.penalty = ck.objective.WeightPenalty(
            self.model,
            options.curvature,
            fisher_kind=options.fisher_kind,
            fisher_decay=options.fisher_decay,
            group=self.ranks.group,
        )

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> Tensor | None:
        if not self.tasks_done:
            return None
        return self.penalty.add_to_grads_(scale * self.options.strength) / scale

    def end_task(self, task: Task) -> None:
        generator = self.setting.generator
        with fisher_batches(self, task, self.options.fisher_samples, generator) as batches:
            self.penalty.update(batches, generator=generator)
        super().end_task(task)

    def coverage(self) -> dict[str, str]:
        return self.penalty.coverage()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"penalty": self.penalty.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.penalty.load_state_dict(state["penalty"])
