"""Kronecker factors that are summed over tasks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature import kfac
from clkernels.curvature.block import Block
from clkernels.curvature.running import Counted, RunningDiagonal, Step, check_finite
from clkernels.curvature.samples import Batches
from clkernels.ops.kfac import KroneckerFactor, kfac_ascent_
from clkernels.ops.kfac_eigen import check_rank

CURVATURES = ("diagonal", "kfac", "ekfac")


def running_curvature(
    model: nn.Module,
    curvature: str,
    kind: str,
    decay: float,
    group: distributed.Group,
    *,
    rank: int | None = None,
    bf16_products: bool = False,
) -> RunningDiagonal:
    """The curvature that `Refresh`, `NaturalGradient` and `WeightPenalty` sum over tasks."""
    if curvature not in CURVATURES:
        raise ValueError(f"unknown curvature {curvature!r}: choose {', '.join(CURVATURES)}")
    check_rank(rank)
    if rank is not None and curvature != "kfac":
        raise ValueError(f"rank is an option of the curvature 'kfac', not of {curvature!r}")
    if curvature != "diagonal":
        return RunningKFAC(model, kind, decay, group, curvature == "ekfac", rank, bf16_products)
    if bf16_products:
        raise ValueError("bf16_products is an option of 'kfac' and 'ekfac', not of 'diagonal'")
    return RunningDiagonal(model, kind, decay, group)


class RunningKFAC(RunningDiagonal):
    """K-FAC summed over tasks. A parameter without factors takes the diagonal Fisher's step."""

    # An optimizer that an earlier version pickled has neither.
    rank: int | None = None
    bf16_products = False

    def __init__(
        self,
        model: nn.Module,
        kind: str,
        decay: float,
        group: distributed.Group,
        corrected: bool,
        rank: int | None,
        bf16_products: bool,
    ) -> None:
        super().__init__(model, kind, decay, group)
        self.corrected, self.rank, self.bf16_products = corrected, rank, bf16_products
        self.blocks: dict[str, Block] = {}
        self.fallbacks: dict[str, str] = {}

    @torch.inference_mode(False)
    def update(self, batches: Batches, generator: torch.Generator | None) -> None:
        if self.corrected and isinstance(batches, Iterator):  # EKFAC reads them twice
            batches = list(batches)
        counted = Counted(batches, self.model)
        new = kfac.kfac_factors(
            self.model, counted, kind=self.kind, generator=generator, group=self.group
        )
        for side in range(2):
            check_finite(new.diagonal | {name: pair[side] for name, pair in new.items()})
        old = self.fitted()
        for name, block in old.items():
            changed = new.layers.get(name, block.layer) != block.layer
            if changed or any(own in new.fallbacks for own in block.layer):
                raise ValueError(
                    f"{name} can no longer be factored as it was: freeze all of it or none"
                )
        blocks = {n: self._merged(layer, *new[n], old.get(n)) for n, layer in new.layers.items()}
        if self.corrected:
            bases = {name: block.bases() for name, block in blocks.items()}
            moments = kfac.ekfac_scales(
                self.model, counted, new.layers, bases, self.kind, generator, self.group
            )
            check_finite(moments)
            for name, block in blocks.items():
                if name in old:
                    moments[name] += distributed.first(
                        self.decay * _in_basis(block, old[name]), self.group
                    )
                blocks[name] = block._replace(factor=block.factor._replace(scales=moments[name]))
        for name in old.keys() - blocks.keys():  # frozen for now
            faded = old[name].factor._replace(scales=self.decay * old[name].factor.scales)
            blocks[name] = old[name]._replace(tasks=self.decay * old[name].tasks, factor=faded)
        self.blocks, self.fallbacks = dict(sorted(blocks.items())), new.fallbacks
        self.add_diagonal(new.diagonal)
        sums = [(float(f.sum()), f.numel()) for f in self.fisher.values()]
        sums += [(block.trace(), math.prod(block.shape)) for block in blocks.values()]
        self.note(sum(s for s, _ in sums) / max(1, sum(n for _, n in sums)), counted.samples)

    def _merged(self, layer: kfac.Layer, a: Tensor, g: Tensor, old: Block | None) -> Block:
        tasks = 1.0 if old is None else self.decay * old.tasks + 1
        if old is not None:
            old_a, old_g = old.matrices()
            a, g = old_a.lerp(a, 1 / tasks), old_g.lerp(g, 1 / tasks)
        return Block.of(layer, tasks, a, g, self.rank, self.bf16_products, self.group)

    def coverage(self) -> dict[str, str]:
        own = "ekfac" if self.corrected else "kfac"
        factored = {name: own for block in self.blocks.values() for name in block.layer if name}
        return factored | {name: f"diagonal: {reason}" for name, reason in self.fallbacks.items()}

    def tied_together(self) -> list[list[str]]:
        return [list(filter(None, block.layer)) for block in self.blocks.values()]

    def fitted(self) -> dict[str, Block]:
        """The blocks, on their weights' device and with their number of outputs."""
        for name, block in self.blocks.items():
            weight = self.params[block.layer.weight]
            shape = kfac.matrix_shape(block.layer, self.params)
            if shape != block.shape or weight.device != block.a.device:
                self.blocks[name] = block.fitted(name, shape, weight.device)
        return self.blocks

    def ascend(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        step: Step,
        rng: Tensor,
        saved: Sequence[Tensor] | None = None,
    ) -> None:
        if not self.blocks:
            return super().ascend(params, grads, step, rng, saved)
        rest = dict(zip(params, grads, strict=True))
        if saved is not None:
            with torch.no_grad():
                torch._foreach_copy_(list(saved), params)

        def take(name: str | None) -> tuple[Any, Any]:
            if name is None:
                return None, None
            param = self.params[name]
            if param not in rest:  # a stand-in takes the step of one that must stay as it is
                return torch.zeros_like(param), torch.zeros_like(param)
            return param, _at_its_norm(param, rest.pop(param)) if step.normalize else rest.pop(
                param
            )

        blocks = [
            b for b in self.fitted().values() if any(n and self.params[n] in rest for n in b.layer)
        ]
        weights, biases = ([take(block.layer[role]) for block in blocks] for role in range(2))
        # Where S is small beside λ, this is the noise of the normalised step, lr·√τ/λ.
        temperature = step.temperature * (step.lr / (2 * step.damping) if step.normalize else 1)
        kfac_ascent_(
            [param for param, _ in weights],
            [grad for _, grad in weights],
            [block.factor for block in blocks],
            biases=[param for param, _ in biases],
            bias_grads=[grad for _, grad in biases],
            lr=step.lr,
            damping=step.damping,
            temperature=temperature,
            rng=rng,
            bf16_products=self.bf16_products,
        )
        if rest:
            super().ascend(list(rest), list(rest.values()), step, rng)
        return None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"blocks": {}, "fallbacks": dict(self.fallbacks)}
        for name, block in self.blocks.items():
            # Plain tuples, which load without running pickled code.
            stored = tuple(block.layer), block.tasks, block.a, block.g, tuple(block.factor)
            state.setdefault("low_rank_blocks" if block.is_low_rank else "blocks", {})[name] = (
                stored
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        params, blocks = dict(self.model.named_parameters()), {}
        stored = state.get("blocks", {}) | state.get("low_rank_blocks", {})
        for name, (names, tasks, a, g, factor) in sorted(stored.items()):
            if any(part is not None and part not in params for part in names):
                raise ValueError(f"the stored Fisher is of another model: it has {name}")
            block = Block(kfac.Layer(*names), tasks, a, g, KroneckerFactor(*factor))
            shape = kfac.matrix_shape(block.layer, params)
            blocks[name] = block.fitted(name, shape, params[block.layer.weight].device)
        super().load_state_dict(state)
        self.blocks, self.fallbacks = blocks, dict(state["fallbacks"])


def _in_basis(new: Block, old: Block) -> Tensor:
    """The diagonal that the old Fisher has in the new eigenbasis."""
    if old.is_low_rank:
        raise ValueError(
            "the stored curvature is low-rank, which 'ekfac' cannot add to: use 'kfac'"
        )
    (new_a, new_g), (old_a, old_g) = new.bases(), old.bases()
    return (new_g.T @ old_g).square_() @ old.factor.scales @ (old_a.T @ new_a).square_()


def _at_its_norm(param: Tensor, grad: Tensor) -> Tensor:
    dtype = torch.promote_types(param.dtype, torch.float32)
    own, theirs = (torch.linalg.vector_norm(t.detach(), dtype=dtype) for t in (grad, param))
    return grad.to(dtype) * torch.where(own > 0, theirs / own, 0)
