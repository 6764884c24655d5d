"""Sending a model's convolutions, products, attention and GELU to the CPU kernels.

A layer keeps its class, its `forward` and its hooks. It is only called within a mode, which sees
the torch functions that the layer calls and replaces those for which a kernel is faster.
"""

import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from clkernels import torch_private
from clkernels.ops.accelerating import Accelerating

Model = TypeVar("Model", bound=nn.Module)

# A smaller layer would lose more in each small call than it could win in a large one.
_LEAST_WEIGHTS = 1 << 15


def accelerate(model: Model, enabled: bool = True) -> Model:
    """Makes the model faster on the CPU in fp32, in place, and returns it.

    Its 3 × 3 convolutions, linear layers, attention and GELU go to our kernels wherever those are
    faster. The results are equal to rounding. Nothing is kept between calls, so weights may be
    changed in any way. Copies and pickles are plain models, and `torch.compile` and export see
    plain layers.

    Args:
        model: any module. Call this again after adding layers, or moving it from a GPU to the CPU.
        enabled: False puts the model back as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    enabled = enabled and all(param.is_cpu for param in model.parameters())
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        call = torch_private.call_override(module)
        if call is None and enabled and _may_gain(module):
            torch_private.override_call(module, _AcceleratedCall(module))
        elif isinstance(call, _AcceleratedCall) and not enabled:
            torch_private.override_call(module, None)
    return model


def is_accelerated(model: nn.Module) -> bool:
    """Whether `accelerate` has taken on any layer of the model."""
    calls = map(torch_private.call_override, model.modules())
    return any(isinstance(call, _AcceleratedCall) for call in calls)


def _may_gain(module: nn.Module) -> bool:
    """A wrong guess costs time only. Other packages' layers are known by their names."""
    name = type(module).__name__
    if isinstance(module, nn.Conv2d):
        is_shortcut = module.kernel_size == (1, 1) and module.stride == (2, 2)
        return (module.kernel_size == (3, 3) or is_shortcut) and module.groups == 1
    if isinstance(module, nn.Linear):
        return module.in_features * module.out_features >= _LEAST_WEIGHTS
    return name == "Conv1D" or name.endswith("Attention") or "GELU" in name


class _AcceleratedCall:
    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)  # A cycle would keep a deleted model's memory.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        first = args[0] if args else None
        if torch.compiler.is_compiling() or (type(first) is Tensor and first.is_nested):
            return torch_private.call_as_usual(module, *args, **kwargs)
        with Accelerating():
            return torch_private.call_as_usual(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Becomes None in a layer that copies its attributes itself, as a parametrized one does."""
        return type(None), ()
