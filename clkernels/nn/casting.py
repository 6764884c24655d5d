"""Casting frozen weights to 16 bits once. Autocast does it again in every pass."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clkernels import torch_private


class _Cast(NamedTuple):
    weight: Tensor
    state: tuple[int, int]
    values: Tensor


class FrozenCasts(TorchFunctionMode):
    """Within it, frozen linear layers under autocast use copies of their weights that it holds.

        casts = ck.nn.FrozenCasts(model, torch.bfloat16)
        with torch.autocast("cuda", torch.bfloat16), casts:
            loss = criterion(model(inputs), labels)

    The results are those of autocast, bit for bit. A weight that has been changed, replaced or
    unfrozen since is left to autocast. A write through `.data` cannot be seen: make a new one then.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        weights = (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear))
        self.casts = {
            id(weight): _Cast(weight, state_of(weight), weight.to(dtype))
            for weight in weights
            if type(weight) is nn.Parameter
            and weight.dtype is torch.float32
            and not (weight.requires_grad or weight.is_inference())
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and len(args) > 1 and (cast := self.casts.get(id(args[1]))):
            device = cast.weight.device.type
            if (
                torch.is_autocast_enabled(device)
                and torch.get_autocast_dtype(device) is cast.values.dtype
                and not cast.weight.requires_grad
                and state_of(cast.weight) == cast.state
            ):
                args = args[0], cast.values, *args[2:]
        return func(*args, **kwargs or {})


def state_of(weight: Tensor) -> tuple[int, int]:
    """It changes when the weight is written to or replaced."""
    return torch_private.version_of(weight), weight.data_ptr()
