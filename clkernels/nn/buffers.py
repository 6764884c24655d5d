"""Modules whose tensors grow from task to task."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


class Growing(nn.Module):
    """Loads a state dict from any point of its growth."""

    growing: ClassVar[Mapping[str, int]]
    """Each growing parameter's or buffer's name, and the dimension along which it grows."""

    @torch.no_grad()
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, dim in self.growing.items():
            current, stored = getattr(self, name), state_dict.get(prefix + name)
            if current is None or not isinstance(stored, Tensor) or stored.dim() != current.dim():
                continue
            # Any other difference is left for torch to report.
            shape = (*current.shape[:dim], stored.shape[dim], *current.shape[dim + 1 :])
            if shape == stored.shape and isinstance(current, nn.Parameter):
                current.grad = None
                current.set_(current.new_empty(shape))  # type: ignore[call-overload]
            elif shape == stored.shape:
                setattr(self, name, current.new_empty(shape))
        super()._load_from_state_dict(state_dict, prefix, *rest)
