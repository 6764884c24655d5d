"""Methods whose loss has a quadratic penalty that holds the weights near their old values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from clkernels.objective import ImplicitDiagonal, Rates
from cltrain.data.tasks import Task
from cltrain.strategy.base import Strategy, StrategyContext
from cltrain.strategy.step import Step


def flat(params: Iterable[Tensor]) -> Tensor:
    """The parameters, one after another."""
    return torch.cat([param.flatten() for param in params])


def regrown(values: Tensor, sizes: Sequence[int], params: Iterable[Tensor]) -> Tensor:
    """Pads a vector for parameters of those sizes with zeros for the rows they have gained."""
    pairs = zip(values.detach().split(list(sizes)), params, strict=True)
    return torch.cat([F.pad(part, (0, param.numel() - len(part))) for part, param in pairs])


class Penalised(Strategy):
    """Knows each weight's highest learning rate, on which the penalty's implicit step depends."""

    @dataclass(frozen=True)
    class Options:
        stable: bool = True
        """Take an implicit step on the penalty where a plain one would overshoot."""

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.rates: dict[str, float] = {}
        """By the parameter's name. A run that resumes within a task has no `begin_task`."""

    def prepare_penalty(self, rates: Rates) -> None:
        """Prepares the steps of a task, at these rates."""
        raise NotImplementedError

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        if self.options.stable:
            # A group's own "lr" is wherever the last task's schedule left it.
            highest = {
                param: group.get("backbone_lr", optimizer.defaults["lr"])
                for group in optimizer.param_groups
                for param in group["params"]
            }
            named = self.context.whole.named_parameters()
            self.rates = {name: highest.get(param, 0) for name, param in named}
        self._apply_rates()

    def _apply_rates(self) -> None:
        named = self.context.whole.named_parameters()
        self.prepare_penalty({param: self.rates.get(name, 0) for name, param in named})

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self.rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A subclass loads its penalty first."""
        self.rates = state["rates"]
        self._apply_rates()


class Anchored(Penalised):
    """Adds strength·ΣΩ(θ − θ*)² to the loss. A subclass sets Ω and θ* at the end of each task."""

    ops = ("quadratic_penalty_",)

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.trained: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self.anchors, self.importance = self.copy_of_weights(), self.zeros()
        self.prepare_penalty({})

    def prepare_penalty(self, rates: Rates) -> None:
        self._implicit = ImplicitDiagonal(
            self.trained, self.importance, self.options.strength, rates
        )

    def copy_of_weights(self) -> list[Tensor]:
        """The trained weights as they are now."""
        return [param.detach().clone() for param in self.trained]

    def zeros(self) -> list[Tensor]:
        """Zeros in the shape of each trained weight."""
        return list(map(torch.zeros_like, self.trained))

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        # A head's new rows have no importance yet.
        earlier = self.anchors + self.importance
        self.anchors, self.importance = self.copy_of_weights(), self.zeros()
        for grown, old in zip(self.anchors + self.importance, earlier, strict=True):
            grown[tuple(map(slice, old.shape))] = old

    def dense_gradients(self) -> list[Tensor]:
        """Each trained weight's `.grad`, which is made dense, or zero where there was none."""
        grads = []
        for param in self.trained:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
            grads.append(param.grad)
        return grads

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> Tensor | None:
        if not self.tasks_done:
            return None
        lists = self.dense_gradients(), self.trained, self.anchors, self.importance
        penalty = ck.quadratic_penalty_(*lists, weight=scale * self.options.strength)
        self._implicit.damp_gradients_()
        return penalty / scale

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"anchors": self.anchors, "importance": self.importance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.anchors, self.importance = (
            self.laid_out(state["anchors"]),
            self.laid_out(state["importance"]),
        )
        super().load_state_dict(state)

    def laid_out(self, stored: list[Tensor]) -> list[Tensor]:
        """Copies of stored tensors, in the memory format of the weights."""
        return [like.copy_(values) for like, values in zip(self.zeros(), stored, strict=True)]
