"""Natural-gradient descent on the ascent kernels."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from clkernels import distributed
from clkernels.curvature.batches import Batches, Forward
from clkernels.curvature.running.diagonal import Step
from clkernels.curvature.running.kfac import running_curvature
from clkernels.curvature.samples import Estimate, check_kind
from clkernels.ops.layout import beside
from clkernels.optim.state import reserve_key, split_extra, with_extra


class NaturalGradient(Optimizer):
    """θ ← θ − lr·(α·F + β·I)⁻¹ ∇L. Until the first `update_curvature`, F = 0.

    With the Fisher of past tasks it moves least where they would suffer most.

    Args:
        params: as for any optimizer. A group may set `lr`, `alpha`, `beta` and `weight_decay`.
        model: the network whose curvature is measured.
        curvature: "diagonal", "kfac" or "ekfac".
        likelihood, forward: as for `diagonal_fisher`.
        fisher_kind, fisher_decay, rank, bf16_products, generator, group: as for `Refresh`.
    """

    def __init__(
        self,
        params: ParamsT,
        model: nn.Module,
        lr: float = 0.03,
        *,
        curvature: str = "diagonal",
        alpha: float = 1.0,
        beta: float = 1.0,
        weight_decay: float = 0.0,
        fisher_kind: str = "sampled",
        fisher_decay: float = 1.0,
        likelihood: str = "categorical",
        forward: Forward | None = None,
        rank: int | None = None,
        bf16_products: bool = False,
        generator: torch.Generator | None = None,
        group: distributed.Group = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("NaturalGradient takes the parameters, then the model that holds them")
        check_kind(fisher_kind)
        if not 0 <= fisher_decay < math.inf:
            raise ValueError(f"fisher_decay must be finite and at least 0, not {fisher_decay}")
        super().__init__(
            params, {"lr": lr, "alpha": alpha, "beta": beta, "weight_decay": weight_decay}
        )
        self._curvature = running_curvature(
            model,
            curvature,
            Estimate(fisher_kind, likelihood, forward),
            fisher_decay,
            group,
            rank=rank,
            bf16_products=bf16_products,
        )
        reserve_key(self, "natural")
        self._generator = generator
        self._rng = torch.zeros(2, dtype=torch.int64)  # only rounds 16-bit weights

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name, value in (self.defaults | param_group).items():
            if name in ("alpha", "beta") and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}")
            if name in ("lr", "weight_decay") and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {value}")
        super().add_param_group(param_group)

    def update_curvature(self, batches: Batches) -> None:
        """Adds to the Fisher. `batches` are as for `diagonal_fisher`."""
        self._curvature.update(batches, self._generator)

    def coverage(self) -> dict[str, str]:
        """For each measured parameter, its kind of curvature, and why if that is a fallback."""
        return self._curvature.coverage()

    def forget(self, names: Collection[str]) -> None:
        """Drops the curvature of parameters that were removed or started afresh."""
        self._curvature.forget(names)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for step, (params, grads) in self._by_step().items():
            self._rng = beside(self._rng, params[0])
            self._curvature.ascend(params, grads, step, self._rng)
        return loss

    @torch.no_grad()
    def _by_step(self) -> dict[Step, tuple[list[Tensor], list[Tensor]]]:
        """Joins groups that differ only in weight decay, since a layer's bias may have its own."""
        alike: dict[Step, tuple[list[Tensor], list[Tensor]]] = {}
        for group in self.param_groups:
            if not (params := [param for param in group["params"] if param.grad is not None]):
                continue
            grads = [param.grad.to_dense() for param in params]
            if group["weight_decay"]:
                grads = list(torch._foreach_add(grads, params, alpha=group["weight_decay"]))
            step = Step(-group["lr"] / group["alpha"], group["beta"] / group["alpha"], 0.0)
            earlier = alike.get(step, ([], []))
            alike[step] = earlier[0] + params, earlier[1] + grads
        steps = {param: step for step, (params, _) in alike.items() for param in params}
        for names in self._curvature.tied_together() if len(alike) > 1 else []:
            if len({steps.get(self._curvature.params[name]) for name in names} - {None}) > 1:
                raise ValueError(
                    f"{' and '.join(names)} share a factor, so they need one lr, alpha and beta"
                )
        return alike

    def state_dict(self) -> dict[str, Any]:
        extra = {
            "rng": self._rng.clone(),
            "generator": None if self._generator is None else self._generator.get_state(),
            "curvature": self._curvature.state_dict(),
        }
        return with_extra(super().state_dict(), "natural", extra)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        plain, extra = split_extra(state_dict, "natural")
        if extra is None:
            raise ValueError("this is not the state of a NaturalGradient")
        self._curvature.load_state_dict(extra["curvature"])
        self._rng = extra["rng"].clone()
        if self._generator is not None and extra["generator"] is not None:
            self._generator.set_state(extra["generator"].cpu())
        super().load_state_dict(plain)

    def __getstate__(self) -> dict[str, Any]:
        extra = {name: vars(self)[name] for name in ("_curvature", "_generator", "_rng")}
        return super().__getstate__() | extra
