"""EWC and refresh learning within a `Continual`: the two methods that keep a Fisher."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature.batches import Batches
from clkernels.curvature.running.names import current_names
from clkernels.objective.penalty import WeightPenalty
from clkernels.optim.refresh import Refresh
from clkernels.optim.settings import smallest_rate


@dataclass(eq=False)
class Fishers:
    """It builds both anew, with what they have measured, when the model or the group changes."""

    ewc_options: dict[str, Any] | None
    refresh_options: dict[str, Any] | None
    seed: int
    generator: torch.Generator = field(default_factory=torch.Generator)
    group: distributed.Group = None
    penalty: WeightPenalty | None = None
    refresh: Refresh | None = None

    @property
    def are_measured(self) -> bool:
        return bool(self._methods)

    @property
    def _methods(self) -> list[WeightPenalty | Refresh]:
        return [method for method in (self.penalty, self.refresh) if method is not None]

    def build(self, model: nn.Module, group: distributed.Group) -> None:
        self.group = group
        if self.ewc_options is not None:
            self.penalty = WeightPenalty(model, group=group, **self.ewc_options)
        if self.refresh_options is not None:
            # The loop's own optimizer takes the descent. This one has its parameters and rate.
            idle = torch.optim.SGD(model.parameters(), lr=0)
            generator = self.generator.manual_seed(self.seed)
            self.refresh = Refresh(
                idle, model, generator=generator, group=group, **self.refresh_options
            )

    def follow(self, model: nn.Module, group: distributed.Group) -> None:
        if group is not self.group or any(method.model is not model for method in self._methods):
            state = self.state_dict()
            self.build(model, group)
            self.load_state_dict(state)

    def forget(self, model: nn.Module, fresh: Set[Tensor]) -> None:
        """Drops the curvature of those parameters, and of any that the model has lost."""
        params, forgotten = dict(model.named_parameters()), []
        for method in self._methods:
            names = current_names(model, measured := method.coverage())
            forgotten += [n for n in measured if n not in names or params[names[n]] in fresh]
        for method in self._methods:
            method.forget(forgotten)

    def refresh_gradients(
        self,
        optimizer: torch.optim.Optimizer,
        params: list[Tensor],
        closure: Callable[[], None],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        assert self.refresh is not None
        self.refresh.param_groups[0].update(params=params, lr=smallest_rate(optimizer))
        self.refresh.refresh_gradients(closure, scaler=scaler)

    def update(self, batches: Callable[[], Batches], seed: int) -> None:
        """Adds an ended task to each Fisher."""
        self.generator.manual_seed(seed)
        if self.penalty is not None:
            self.penalty.update(batches(), generator=self.generator)
        if self.refresh is not None:
            self.refresh.update_curvature(batches())

    def state_dict(self) -> dict[str, Any]:
        state = {}
        if self.penalty is not None:
            state["ewc"] = self.penalty.state_dict()
        if self.refresh is not None:
            state["refresh"] = self.refresh.state_dict()["refresh"]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.penalty is not None:
            self.penalty.load_state_dict(state["ewc"])
        if self.refresh is not None:
            self.refresh.load_state_dict(self.refresh.state_dict() | {"refresh": state["refresh"]})
