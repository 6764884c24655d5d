"""Online elastic weight consolidation (Schwarz et al., 2018)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import clkernels as ck
from clkernels.objective import ImplicitPenalty, Rates
from cltrain import Step, StrategyContext, Task, fisher_batches
from cltrain.methods.shared import Penalised
from cltrain.options import FisherKind, FisherOptions, Weight


class OnlineEWC(Penalised):
    """Online elastic weight consolidation.

    Each weight is held near its old value, as firmly as its Fisher on the past tasks says.
    """

    @dataclass(frozen=True)
    class Options(Penalised.Options, FisherOptions):
        fisher_kind: FisherKind = "weighted"
        strength: Weight = 1000.0
        """Weight of the Fisher-weighted squared distance to the old weights."""

    name = "ewc"
    capture_blocker = None
    ops = (
        "quadratic_penalty_",
        "accumulate_squares_",
        "accumulate_gradient_squares_",
        "kfac_ascent_",
    )

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.penalty = ck.objective.WeightPenalty(
            context.whole,
            options.curvature,
            fisher_kind=options.fisher_kind,
            fisher_decay=options.fisher_decay,
            rank=options.rank,
            bf16_products=options.bf16_products,
            group=self.ranks.group,
        )
        self.prepare_penalty({})

    def prepare_penalty(self, rates: Rates) -> None:
        self._implicit = ImplicitPenalty(self.penalty, self.options.strength, rates)

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> Tensor | None:
        if not self.tasks_done:
            return None
        return self._implicit.add_to_grads_(scale) / scale

    def end_task(self, task: Task) -> None:
        generator = self.context.generator
        with fisher_batches(self, task, self.options.fisher_samples, generator) as batches:
            self.penalty.update(batches, generator=generator)

    def coverage(self) -> dict[str, str]:
        return self.penalty.coverage()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"penalty": self.penalty.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.penalty.load_state_dict(state["penalty"])
        super().load_state_dict(state)
