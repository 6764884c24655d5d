"""The run's optimizer, from its options."""

from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from clkernels import torch_private
from cltrain.config.settings import Settings
from cltrain.engine import lifecycle
from cltrain.strategy.base import Strategy


class PlainSGD(torch.optim.SGD):
    """SGD without momentum or weight decay, with the same bits as torch's.

    It skips torch's bookkeeping, which takes longer than the update itself on a small MLP.
    """

    @torch_private.without_profiler_hook
    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if params := [param for param in group["params"] if param.grad is not None]:
                    torch._foreach_add_(params, [p.grad for p in params], alpha=-group["lr"])
        return loss


def build(
    strategy: Strategy, settings: Settings, generator: torch.Generator
) -> torch.optim.Optimizer:
    """The optimizer for the model's and the method's parameters."""
    config, params = settings.config, lifecycle.parameters(strategy)
    common: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    if settings.natural is not None:
        given = {name: v for name, v in vars(settings.natural).items() if name != "fisher_samples"}
        return ck.optim.NaturalGradient(
            params,
            strategy.model,
            generator=generator,
            group=strategy.ranks.group,
            **common | given,
        )
    if config.fused:
        common["fused"] = True
    if config.optimizer == "adam":
        return torch.optim.Adam(
            params, capturable=bool(config.fused) and params[0].is_cuda, **common
        )
    plain = not (config.fused or config.momentum or config.weight_decay)
    return (PlainSGD if plain else torch.optim.SGD)(params, momentum=config.momentum, **common)


def can_fuse(strategy: Strategy, settings: Settings) -> bool:
    """Whether torch's fused optimizers can train these parameters."""
    sparse = any(getattr(module, "sparse", None) is True for module in strategy.model.modules())
    floats = all(param.is_floating_point() for param in lifecycle.parameters(strategy))
    return settings.natural is None and floats and not sparse


def start_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its first momentum unwritten if that step overflows. Zeros act the same."""
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum"):
            for param in filter(lambda p: p.requires_grad, group["params"]):
                optimizer.state[param].setdefault("momentum_buffer", torch.zeros_like(param))


def state_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's state without its options, which may differ on another device."""
    return {key: value for key, value in optimizer.state_dict().items() if key != "param_groups"}


def load_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Loads the optimizer's state, and keeps its present options."""
    groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict(state | {"param_groups": groups})


class Rate:
    """Sets the learning rate. A graph would freeze a float, so there it is a tensor."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device | None) -> None:
        self.groups = optimizer.param_groups
        self.value: float | None = None
        self.tensor: Tensor | None = None if device is None else torch.zeros((), device=device)

    def set(self, value: float) -> None:
        if value != self.value:
            self.value = value
            for group in self.groups:
                group["lr"] = value if self.tensor is None else self.tensor.fill_(value)
