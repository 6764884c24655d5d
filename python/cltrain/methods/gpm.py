"""Gradient projection memory (Saha et al., 2021)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from cltrain import InputError, Step, Strategy, StrategyContext, Task, fisher_batches
from cltrain.options import Count, Share


class GPM(Strategy):
    """Gradient projection memory.

    Each layer learns only in directions that the past tasks' inputs did not span. A bias counts as
    the weight of a constant input. Parameters that have no inputs to project off, such as a norm
    layer's, stay as the first task left them, and so do its statistics.
    """

    @dataclass(frozen=True)
    class Options:
        energy: Share = 0.97
        """The share of a layer's inputs' squared norm that its basis must hold."""
        samples: Count = 256
        """Samples of a task whose inputs extend the bases."""

    name = "gpm"
    capture_blocker = None
    accepts = ("cpr",)
    defaults = {"heads": "per-task", "optimizer": "sgd"}
    ops = "project_keys", "accumulate_squares_"

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.params = dict(context.whole.named_parameters())
        self.bases: dict[tuple[str, ...], Tensor] = {}
        """The basis of each layer's past inputs, by the names of its weight and bias."""
        # Where each task has its own rows of the head, they need no protection.
        own_rows = context.own_heads and len(context.task_sizes) == context.tasks
        head = self.network.head
        self.free = set(head.parameters()) if own_rows and head is not None else set()

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.SGD) or optimizer.defaults["weight_decay"]:
            raise InputError(
                "gpm needs --optimizer sgd without --weight-decay: any other step leaves the "
                "space that the gradient was projected to"
            )
        optimizer.state.clear()  # the last task's momentum was not projected

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        for module in self.model.modules():
            if self.tasks_done and hasattr(module, "running_mean"):
                module.eval()

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> None:
        if not self.tasks_done:
            return
        trained = self.free | {self.params[name] for names in self.bases for name in names}
        for param in self.params.values():
            param.grad = param.grad if param in trained else None
        for names, basis in self.bases.items():
            grads = [grad for name in names if (grad := self.params[name].grad) is not None]
            if len(grads) == len(names):
                columns = [grad.reshape(len(grad), -1) for grad in grads]
                parts = ck.project_keys(torch.cat(columns, 1), basis).split(columns[0].shape[1], 1)
                for grad, part in zip(grads, parts, strict=True):
                    grad.copy_(part.view(grad.shape))

    def end_task(self, task: Task) -> None:
        with fisher_batches(self, task, self.options.samples, self.context.generator) as batches:
            factors = ck.curvature.kfac_factors(
                self.context.whole, batches, kind="empirical", group=self.ranks.group
            )
        if not factors:
            raise InputError(
                f"gpm found no layer to project: {next(iter(factors.fallbacks.values()))}"
            )
        for name, (moments, _) in factors.items():
            names = tuple(filter(None, factors.layers[name]))
            if self.params[names[0]] not in self.free:
                self.bases[names] = ck.extend_basis(
                    self.bases.get(names), moments, energy=self.options.energy, moments=True
                )

    def state_dict(self) -> dict[str, Any]:
        return {"bases": dict(self.bases)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bases = dict(state["bases"])
