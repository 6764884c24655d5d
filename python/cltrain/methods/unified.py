"""A method that is nothing but its terms: cross-entropy, and the user's Bregman divergences."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from clkernels.objective import Potential
from cltrain import (
    Batch,
    InputError,
    LossTerm,
    Outputs,
    Strategy,
    StrategyContext,
    Task,
    from_targets,
    from_teacher,
    from_uniform,
)
from cltrain.methods.shared import check_known, flat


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
    """Your own terms, from Python.

    It is the unified objective of Wang et al. (2024), with the terms of `cltrain.run(terms=...)`.
    """

    name = "unified"
    capture_blocker = None
    takes_terms = True

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.targets = {term.target for term in context.terms}
        self.needs_teacher |= "teacher" in self.targets
        self.stores_logits |= bool(self.targets & {"labels", "logits"})
        self.anchor: Tensor | None = None
        """The weights after the last task, as one vector."""

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        if self.anchor is not None:
            self.anchor = flat(self.model.parameters()).detach()

    def terms(self) -> list[LossTerm]:
        terms = []
        for term in self.context.terms:
            potential, how = term.potential, (term.weight, term.reverse)
            if term.target in ("labels", "logits"):
                terms.append(from_targets(potential, getattr(self.memory, term.target), *how))
            elif term.target == "uniform":
                terms.append(from_uniform(potential, *how))
            elif term.target == "teacher" and self.tasks_done:
                terms.append(from_teacher(potential, self.past_classes, *how))
            elif term.target == "weights" and self.anchor is not None:
                terms.append(LossTerm(functools.partial(self._from_anchor, term, self.anchor)))
        return terms

    def _from_anchor(self, term: Term, anchor: Tensor, _batch: Batch, _outputs: Outputs) -> Tensor:
        now = flat(self.model.parameters())
        pair = (now, anchor) if term.reverse else (anchor, now)
        return term.weight * term.potential.divergence(*pair)

    def end_task(self, task: Task) -> None:
        if "weights" in self.targets:
            self.anchor = flat(self.model.parameters()).detach()

    def state_dict(self) -> dict[str, Any]:
        return {"anchor": self.anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.anchor = state["anchor"]
