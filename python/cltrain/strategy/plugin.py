"""The base class of plug-ins."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.models.network import Outputs
from cltrain.strategy.classify import Classes, best_within, nearest_within
from cltrain.strategy.component import CLASSIFYING_HOOKS, Component, overridden_outside

if TYPE_CHECKING:
    from cltrain.strategy.base import Strategy


class Plugin(Component):
    """Adds terms to any method, and may take over its predictions. `--add` names one.

    It reads its host as `self.strategy`, and sets none of the host's attributes. What it needs, it
    declares, as in `needs_teacher = True` or `stores = True`. Its hooks run after the host's.
    """

    def __init__(self, strategy: "Strategy", options: Any) -> None:
        self.strategy = strategy
        self.options = options
        self.memory = strategy.memory

    def begin_task(self, task: Task) -> None:
        """Called before a task's first step."""

    def classifies(self) -> bool:
        """Whether its predictions replace the host's, in this task or a later one."""
        kind = type(self)
        return any(getattr(kind, h) is not getattr(Plugin, h) for h in CLASSIFYING_HOOKS)

    def scores(self, outputs: Outputs) -> Tensor | None:
        """As `Strategy.scores`, or None to leave the predictions to the host."""
        vertices = self.vertices()
        return None if vertices is None else ck.etf_logits(outputs.features, vertices)

    def predict(self, outputs: Outputs, allowed: Sequence[Classes]) -> list[Tensor] | None:
        """As `Strategy.predict`, or None to leave the predictions to the host."""
        if not overridden_outside(self, "scores") and (vertices := self.vertices()) is not None:
            return nearest_within(outputs.features, vertices, allowed)
        return None if (scores := self.scores(outputs)) is None else best_within(scores, allowed)
