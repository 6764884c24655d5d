"""Gradient scaling over the several backward passes of one refresh step, without a host wait."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from clkernels import torch_private


class OverflowWatch:
    """Unscales each pass's gradients, and remembers on the device whether any overflowed."""

    def __init__(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        self.scaler = scaler
        self.optimizer = optimizer
        self.finite: Tensor | bool = True
        # A scaler unscales once for each optimizer, which it knows by `id`. So each ascent has a
        # stand-in, which must live until the scaler's update.
        self._stand_ins: list[Any] = []

    def before_ascent(self, grads: list[Tensor]) -> None:
        self._stand_ins.append(SimpleNamespace(param_groups=self.optimizer.param_groups))
        self.scaler.unscale_(self._stand_ins[-1])
        self._note(grads)
        for grad in grads:
            _values(grad).nan_to_num_(0, 0, 0)  # the closure never sees weights that are not finite

    def before_descent(self, grads: list[Tensor]) -> None:
        """Makes the scaler skip this step if an earlier pass overflowed."""
        self._note(grads)
        poison = torch.where(torch.as_tensor(self.finite), 1.0, torch.nan)
        for grad in grads[:1]:
            _values(grad).mul_(poison)

    def _note(self, grads: list[Tensor]) -> None:
        if filled := [values for values in map(_values, grads) if values.numel()]:
            largest = torch.stack(torch._foreach_norm(filled, torch.inf))
            self.finite = largest.isfinite().all() & self.finite


def _values(grad: Tensor) -> Tensor:
    return torch_private.sparse_values(grad) if grad.is_sparse else grad
