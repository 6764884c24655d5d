"""Online EWC's penalty on a model's weights."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import distributed, sharding
from clkernels.curvature.batches import Batches, Forward
from clkernels.curvature.running.block import Block
from clkernels.curvature.running.diagonal import fit
from clkernels.curvature.running.kfac import RunningKFAC, running_curvature
from clkernels.curvature.running.names import ByName, renamed
from clkernels.curvature.running.sharded import RunningSharded
from clkernels.curvature.samples import Estimate
from clkernels.ops.penalty import quadratic_penalty, quadratic_penalty_

_STATE_FORMAT = 1


class WeightPenalty:
    """weight·(θ − θ*)ᵀ F (θ − θ*), where θ* and F are from the last `update`. Before one it is 0.

    Under FSDP2 all ranks must call it, and `add_to_grads_` is cheaper than a term in the loss,
    which makes FSDP gather the outermost unit once more.

    Args:
        curvature: "diagonal", "kfac" or "ekfac". With "diagonal" the model may be under FSDP2.
        fisher_kind: the `kind` of `diagonal_fisher`. The default is "weighted" where a sample has
            one class label, and "sampled" for sequences and the other likelihoods.
        fisher_decay: F ← decay·F + F_new.
        rank, bf16_products: as for `Refresh`.
        likelihood, forward, group: as for `diagonal_fisher`.
    """

    def __init__(
        self,
        model: nn.Module,
        curvature: str = "diagonal",
        *,
        fisher_kind: str | None = None,
        fisher_decay: float = 1.0,
        likelihood: str = "categorical",
        forward: Forward | None = None,
        rank: int | None = None,
        bf16_products: bool = False,
        group: distributed.Group = None,
    ) -> None:
        if not 0 <= fisher_decay < math.inf:
            raise ValueError(f"fisher_decay must be finite and at least 0, not {fisher_decay}")
        self.model = model
        self._curvature = running_curvature(
            model,
            curvature,
            Estimate(fisher_kind, likelihood, forward),
            fisher_decay,
            group,
            rank=rank,
            bf16_products=bf16_products,
            takes_shards=True,
        )
        self._anchors: dict[str, Tensor] = {}
        self._params = ByName(model)

    @torch.inference_mode(False)
    def update(self, batches: Batches, *, generator: torch.Generator | None = None) -> None:
        """At a task's end: adds its Fisher, and anchors the weights where they are."""
        self._curvature.update(batches, generator)
        measured = [*self._curvature.fisher, *(n for b in self._blocks() for n in b.layer if n)]
        self._anchors = {name: self._params[name].detach().clone() for name in measured}

    def coverage(self) -> dict[str, str]:
        """For each measured parameter, its kind of curvature, and why if that is a fallback."""
        return self._curvature.coverage()

    def forget(self, names: Collection[str]) -> None:
        """Drops the Fisher and the anchors of parameters that were removed or started afresh."""
        self._curvature.forget(names)
        self._anchors = {name: old for name, old in self._anchors.items() if name not in names}

    def __call__(self, weight: float | Tensor = 1.0) -> Tensor:
        """The penalty, as a term of the loss."""
        operands = self._diagonal_operands()
        total = self._total(quadratic_penalty, operands, weight)
        with self._in_full_precision():
            for moved, pull, _ in self._factored():
                total = total + weight * (moved * pull).sum()
        return total

    @torch.no_grad()
    def add_to_grads_(self, weight: float | Tensor = 1.0) -> Tensor:
        """After `backward`: adds the penalty's gradient to `.grad`, and returns its value.

        Under a `GradScaler`, unscale first.
        """
        operands = self._diagonal_operands()
        grads = list(map(_grad_of, operands[0]))
        total = self._total(quadratic_penalty_, (grads, *operands), weight)
        with self._in_full_precision():
            for moved, pull, block in self._factored():
                pull *= weight
                total = total + torch.dot(moved.flatten(), pull.flatten())
                weight_name, bias_name = block.layer
                if (param := self._params[weight_name]).requires_grad:
                    grad = block.as_out_by_in(_grad_of(param))
                    grad.add_(pull[:, : grad[0].numel()].reshape(grad.shape), alpha=2)
                if bias_name and (param := self._params[bias_name]).requires_grad:
                    _grad_of(param).add_(pull[:, -1], alpha=2)
        return total

    def _total(
        self, op: Callable[..., Tensor], operands: Sequence[list[Tensor]], weight: float | Tensor
    ) -> Tensor:
        """The op's value for the parameters with a diagonal Fisher, over all of their shards."""
        if not operands[0]:
            return self._zero()
        if not isinstance(self._curvature, RunningSharded):
            return op(*operands, weight=weight)
        part = op(*map(sharding.local, operands), weight=weight)
        return sharding.summed(part, self._curvature.mesh)

    def _blocks(self) -> list[Block]:
        curvature = self._curvature
        return list(curvature.fitted().values()) if isinstance(curvature, RunningKFAC) else []

    def _anchor(self, name: str, param: Tensor) -> Tensor:
        anchor = self._anchors[name]
        if anchor.shape != param.shape or anchor.device != param.device:
            anchor = self._anchors[name] = fit(name, anchor, param)
        return anchor

    def _diagonal_operands(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        if self._curvature.is_sharded:
            sharding.reshard(self.model)
        found = ((name, self._params[name]) for name in self._curvature.fisher)
        trained = {name: param for name, param in found if param.requires_grad}
        params = list(trained.values())
        anchors = list(map(self._anchor, trained, params))
        return params, anchors, list(map(self._curvature.fisher_of, params))

    def _factored(self) -> Iterator[tuple[Tensor, Tensor, Block]]:
        """For each layer: ΔW with its bias as the last column, F·ΔW, and its block."""
        if not isinstance(curvature := self._curvature, RunningKFAC):
            return
        for block in self._blocks():
            params = {name: self._params[name] for name in block.layer if name}
            moves = [p.to(block.a.dtype) - self._anchor(name, p) for name, p in params.items()]
            moves[0] = block.as_out_by_in(moves[0])
            moved = torch.cat([move.reshape(len(move), -1) for move in moves], 1)
            pull = block.times(
                moved, corrected=curvature.corrected, bf16_products=curvature.bf16_products
            )
            yield moved, pull, block

    def _zero(self) -> Tensor:
        return torch.zeros((), device=next(self.model.parameters()).device)

    def _in_full_precision(self) -> torch.autocast:
        return torch.autocast(next(self.model.parameters()).device.type, enabled=False)

    def state_dict(self) -> dict[str, Any]:
        curvature, anchors = self._curvature.state_dict(), dict(self._anchors)
        if self._curvature.is_sharded:  # A sharded checkpoint is loaded into these tensors.
            for name in (name for name in curvature["fisher"] if name not in self._anchors):
                anchors[name] = self._params[name].detach().clone()
        return {"format": _STATE_FORMAT, "curvature": curvature, "anchors": anchors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format"] > _STATE_FORMAT:
            raise ValueError(
                f"this state has format {state['format']}: upgrade clkernels to load it"
            )
        self._curvature.load_state_dict(state["curvature"])
        anchors = renamed(self.model, state["anchors"])
        if isinstance(self._curvature, RunningSharded):
            anchors = self._curvature.placed(anchors)
        self._anchors = {name: fit(name, old, self._params[name]) for name, old in anchors.items()}


def _grad_of(param: Tensor) -> Tensor:
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    elif param.grad.is_sparse:
        param.grad = param.grad.to_dense()
    return param.grad
