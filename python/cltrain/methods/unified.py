"""A method that is nothing but its terms: cross-entropy, and the user's Bregman divergences."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from clkernels.objective import Potential
from cltrain.data.tasks import Task
from cltrain.errors import InputError, check_known
from cltrain.strategy import terms as objective
from cltrain.strategy.base import Setting, Strategy
from cltrain.strategy.step import Step


@dataclass(frozen=True)
class Term:
    """weight·D(target, output) under a potential, or with `reverse`, weight·D(output, target).

    Args:
        target: "labels" or "logits", as they were stored with replayed samples; "teacher" for the
            past classes' logits of the last task's network; "uniform" for logits of zero; or
            "weights", which compares all weights, as one point, with those after the last task.
    """

    potential: Potential
    target: str
    weight: float = 1.0
    reverse: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.potential, Potential):
            raise InputError(
                f"a term needs an instance of clkernels.objective.Potential, not {self.potential!r}"
            )
        check_known("target", self.target, ["labels", "logits", "teacher", "uniform", "weights"])
        if not 0 <= self.weight < math.inf:
            raise InputError(f"a term's weight must be finite and at least 0, not {self.weight}")

    def __str__(self) -> str:
        pair = [self.target, "output"][:: -1 if self.reverse else 1]
        return f"{self.weight:g} {type(self.potential).__name__}({', '.join(pair)})"


class Unified(Strategy):
    options: Sequence[Term]

    def __init__(self, setting: Setting, options: Sequence[Term]) -> None:
        super().__init__(setting, options)
        self.targets = {term.target for term in options}
        self.distills = "teacher" in self.targets
        self.stores = bool(self.targets & {"labels", "logits"})
        self.anchor: Tensor | None = None

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        before = [param.numel() for param in self.model.parameters()]
        super().make_room(sizes, tasks, optimizer)
        if self.anchor is not None:
            self.anchor = objective.regrown(self.anchor, before, self.model.parameters())

    def terms(self) -> list[objective.Term]:
        terms: list[objective.Term] = []
        for term in self.options:
            potential, how = term.potential, (term.weight, term.reverse)
            if term.target in ("labels", "logits"):
                terms.append(
                    objective.OutputTerm(potential, getattr(self.memory, term.target), *how)
                )
            elif term.target == "uniform":
                terms.append(objective.UniformTerm(potential, *how))
            elif term.target == "teacher" and self.teacher is not None:
                terms.append(objective.TeacherTerm(potential, self.past_classes, *how))
            elif term.target == "weights" and self.anchor is not None:
                distance = functools.partial(self._distance, term, self.anchor)
                terms.append(objective.WeightTerm(distance, term.weight))
        return terms

    def _distance(self, term: Term, anchor: Tensor) -> Tensor:
        now = objective.flat(self.model.parameters())
        return term.potential.divergence(*((now, anchor) if term.reverse else (anchor, now)))

    def record(self, step: Step, logits: Tensor) -> None:
        if self.stores:
            self.store_with_logits(step, logits)

    def end_task(self, task: Task) -> None:
        if "weights" in self.targets:
            self.anchor = objective.flat(self.model.parameters()).detach()
        super().end_task(task)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"anchor": self.anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.anchor = state["anchor"]
