"""The settings of refresh learning, and its two presets."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from clkernels.curvature.samples import check_kind


@dataclass(frozen=True)
class Settings:
    """The defaults are the `paper` preset."""

    lr: float = 0.03
    """γ, the size of the ascent step."""
    damping: float = 1.0
    """λ, added to the Fisher."""
    temperature: float | None = None
    """τ, the strength of the noise. None is 1 / the samples that the Fisher has seen."""
    normalize: bool = False
    """Whether each tensor's gradient is rescaled to the norm of its weights."""
    relative_fisher: bool = True
    """Whether the Fisher is divided by its mean over all parameters."""
    restore: bool = True
    """Whether the descent starts from the original weights, not the unlearned ones."""
    interval: int = 2
    """Every so many steps refresh; the others are the inner optimizer's alone."""
    ascent_steps: int = 1
    """J, the ascents before each descent."""
    fisher_kind: str = "sampled"
    """The `kind` of `diagonal_fisher`."""
    fisher_decay: float = 1.0
    """F ← decay·F + F_new at each update."""

    def __post_init__(self) -> None:
        check_kind(self.fisher_kind)
        if not 0 < self.damping < math.inf:
            raise ValueError(f"damping must be positive and finite, not {self.damping}")
        for name in ("lr", "temperature", "fisher_decay"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {value}")
        for name in ("interval", "ascent_steps"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value}")


PRESETS = {
    "paper": Settings(),
    # 1e-5·(‖θ‖·g/‖g‖ + 1e-3·ξ)/(1 + 1e-3·F), with the fraction extended by 1e3.
    "official": Settings(
        lr=1e-2,
        damping=1e3,
        temperature=1e-6,
        normalize=True,
        relative_fisher=False,
        restore=False,
        interval=1,
        fisher_kind="weighted",
        fisher_decay=1e-5,
    ),
}


def resolve(preset: str, overrides: dict[str, Any]) -> Settings:
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}: choose {' or '.join(PRESETS)}")
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in overrides:
        if name not in known:
            raise TypeError(f"Refresh has no option {name!r}; its options are {', '.join(known)}")
    return dataclasses.replace(PRESETS[preset], **overrides)


def smallest_rate(optimizer: Optimizer) -> float | Tensor:
    """The optimizer's smallest learning rate, and at most the paper's.

    The paper ascends as far as it descends, from random weights. A smaller rate, as a pretrained
    model gets, says that the weights bear less. A rate on a device is not read by the host.
    """
    groups = (g for g in optimizer.param_groups if any(p.requires_grad for p in g["params"]))
    rates = [group["lr"] for group in groups if group.get("lr") is not None]
    least = min([Settings.lr, *(rate for rate in rates if not isinstance(rate, Tensor))])
    if tensors := [rate for rate in rates if isinstance(rate, Tensor)]:
        return functools.reduce(torch.minimum, tensors).clamp(max=least)
    return least
