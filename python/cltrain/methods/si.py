"""Synaptic intelligence (Zenke et al., 2017)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cltrain import Step, StrategyContext, Task
from cltrain.methods.shared import Anchored
from cltrain.options import Positive, Weight


class SI(Anchored):
    """Synaptic intelligence.

    A weight's importance is how much its moves lowered the loss, over its squared displacement.
    """

    @dataclass(frozen=True)
    class Options(Anchored.Options):
        strength: Weight = 1000.0
        """Weight of the penalty."""
        damping: Positive = 0.9
        """Added to the square of each weight's change over a task."""

    name = "si"
    capture_blocker = None

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self._start_path()

    def _start_path(self) -> None:
        self.path = self.zeros()
        """ω, the sum of −g·Δθ over the task's steps."""
        self._before, self._gradients = self.copy_of_weights(), self.zeros()

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        super().extend_tasks(optimizer)
        self._start_path()

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().begin_task(task, optimizer)
        self._start_path()

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> Tensor | None:
        # Each call overwrites the copy, and a step's last call is that of its descent.
        torch._foreach_copy_(self._gradients, self.dense_gradients())
        if isinstance(scale, Tensor):  # Under fp16 a step that overflows is skipped.
            for gradient in self._gradients:
                gradient.div_(scale).nan_to_num_(0, 0, 0)
        return super().adjust_gradients(step, scale)

    @torch.no_grad()
    def record(self, step: Step, logits: Tensor) -> None:
        super().record(step, logits)
        torch._foreach_sub_(self._before, self.trained)
        torch._foreach_addcmul_(self.path, self._gradients, self._before)
        torch._foreach_copy_(self._before, self.trained)

    def end_task(self, task: Task) -> None:
        weights = self.copy_of_weights()
        for total, path, now, old in zip(
            self.importance, self.path, weights, self.anchors, strict=True
        ):
            total += path / ((now - old).square() + self.options.damping)
            if self.options.stable:  # A negative importance drives its weight away without bound.
                total.clamp_(min=0)
        self.anchors = weights

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"path": self.path}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._start_path()
        self.path = self.laid_out(state["path"])
