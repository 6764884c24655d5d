"""Kronecker factors that are summed over tasks."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import distributed, sharding
from clkernels.curvature import kfac
from clkernels.curvature.batches import Batches
from clkernels.curvature.kfac_collectors import Layer, matrix_shape
from clkernels.curvature.running.block import Block
from clkernels.curvature.running.diagonal import RunningDiagonal, Step, check_finite
from clkernels.curvature.running.names import current_names, renamed
from clkernels.curvature.running.sharded import RunningSharded
from clkernels.curvature.samples import Estimate
from clkernels.ops.kfac import KroneckerFactor, kfac_ascent_
from clkernels.ops.kfac_eigen import check_rank

CURVATURES = ("diagonal", "kfac", "ekfac")


def running_curvature(
    model: nn.Module,
    curvature: str,
    estimate: Estimate,
    decay: float,
    group: distributed.Group,
    *,
    rank: int | None = None,
    bf16_products: bool = False,
    takes_shards: bool = False,
) -> RunningDiagonal:
    """The curvature that `Refresh`, `NaturalGradient` and `WeightPenalty` sum over tasks."""
    if curvature not in CURVATURES:
        raise ValueError(f"unknown curvature {curvature!r}: choose {', '.join(CURVATURES)}")
    check_rank(rank)
    if rank is not None and curvature != "kfac":
        raise ValueError(f"rank is an option of the curvature 'kfac', not of {curvature!r}")
    if curvature != "diagonal":
        return RunningKFAC(model, estimate, decay, group, curvature == "ekfac", rank, bf16_products)
    if bf16_products:
        raise ValueError("bf16_products is an option of 'kfac' and 'ekfac', not of 'diagonal'")
    kind = RunningSharded if takes_shards and sharding.is_sharded(model) else RunningDiagonal
    return kind(model, estimate, decay, group)


class RunningKFAC(RunningDiagonal):
    """K-FAC summed over tasks. A parameter without factors takes the diagonal Fisher's step."""

    # An optimizer that an earlier version pickled has neither.
    rank: int | None = None
    bf16_products = False

    def __init__(
        self,
        model: nn.Module,
        estimate: Estimate,
        decay: float,
        group: distributed.Group,
        corrected: bool,
        rank: int | None,
        bf16_products: bool,
    ) -> None:
        super().__init__(model, estimate, decay, group)
        self.corrected, self.rank, self.bf16_products = corrected, rank, bf16_products
        self.blocks: dict[str, Block] = {}
        self.fallbacks: dict[str, str] = {}

    @torch.inference_mode(False)
    def update(self, batches: Batches, generator: torch.Generator | None) -> None:
        if self.corrected and isinstance(batches, Iterator):  # EKFAC reads them twice
            batches = list(batches)
        # The step has no room for a diagonal Fisher beside a layer's factors.
        measured = [name for name, old in renamed(self.model, self.fisher).items() if old.any()]
        new, samples = kfac.measure_factors(
            self.model, batches, self.estimate, generator, self.group, stay_diagonal=measured
        )
        for side in range(2):
            check_finite(new.diagonal | {name: pair[side] for name, pair in new.items()})
        old = self._placed(self.fitted().values())
        for name, block in old.items():
            changed = new.layers.get(name, block.layer) != block.layer
            if changed or any(
                new.fallbacks.get(n, kfac.UNUSED) != kfac.UNUSED for n in block.layer if n
            ):
                raise ValueError(
                    f"{name} can no longer be factored as it was: freeze all of it or none"
                )
        blocks = {
            name: self._merged(layer, *new[name], old.get(name))._replace(
                transposed=name in new.transposed
            )
            for name, layer in new.layers.items()
        }
        if self.corrected:
            bases = {name: block.bases() for name, block in blocks.items()}
            moments = kfac.ekfac_scales(
                self.model, batches, new.layers, bases, self.estimate, generator, self.group
            )
            check_finite(moments)
            for name, block in blocks.items():
                if name in old:
                    moments[name] += distributed.first(
                        self.decay * _in_basis(block, old[name]), self.group
                    )
                blocks[name] = block._replace(factor=block.factor._replace(scales=moments[name]))
        for name in old.keys() - blocks.keys():  # frozen for now, or not used by this task
            faded = old[name].factor._replace(scales=self.decay * old[name].factor.scales)
            blocks[name] = old[name]._replace(tasks=self.decay * old[name].tasks, factor=faded)
        self.blocks = dict(sorted(blocks.items()))
        self.add_diagonal(new.diagonal)
        factored = {name for block in blocks.values() for name in block.layer}
        self.fisher = {name: part for name, part in self.fisher.items() if name not in factored}
        first_reasons = {name: self.fallbacks[name] for name in self.fallbacks.keys() & measured}
        reasons = new.fallbacks | first_reasons
        self.fallbacks = {name: reasons[name] for name in new.fallbacks if name not in factored}
        sums = [(float(f.sum()), f.numel()) for f in self.fisher.values()]
        sums += [(block.trace(), math.prod(block.shape)) for block in blocks.values()]
        self.note(sum(s for s, _ in sums) / max(1, sum(n for _, n in sums)), samples)

    def _merged(self, layer: Layer, a: Tensor, g: Tensor, old: Block | None) -> Block:
        tasks = 1.0 if old is None else self.decay * old.tasks + 1
        if old is not None:
            old_a, old_g = old.matrices()
            a, g = old_a.lerp(a, 1 / tasks), old_g.lerp(g, 1 / tasks)
        return Block.of(layer, tasks, a, g, self.rank, self.bf16_products, self.group)

    def forget(self, names: Collection[str]) -> None:
        super().forget(names)
        self.blocks = {n: b for n, b in self.blocks.items() if b.layer.weight not in names}
        self.fallbacks = {name: why for name, why in self.fallbacks.items() if name not in names}

    def coverage(self) -> dict[str, str]:
        kind = "ekfac" if self.corrected else "kfac"
        factored = {name: kind for block in self.blocks.values() for name in block.layer if name}
        return factored | {name: f"diagonal: {reason}" for name, reason in self.fallbacks.items()}

    def tied_together(self) -> list[list[str]]:
        return [list(filter(None, block.layer)) for block in self.blocks.values()]

    def fitted(self) -> dict[str, Block]:
        """The blocks, on their weights' device and with their number of outputs."""
        self.blocks = {name: self._fitted_block(block) for name, block in self.blocks.items()}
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

        def take(block: Block, name: str | None) -> tuple[Any, Any]:
            if name is None:
                return None, None
            param = self.params[name]
            if param not in rest:  # a stand-in takes the step of one that must stay as it is
                param, grad = torch.zeros_like(param), torch.zeros_like(param)
            else:
                grad = _at_its_norm(param, rest.pop(param)) if step.normalize else rest.pop(param)
            if block.transposed and name == block.layer.weight:
                return param.detach().T, grad.T
            return param, grad

        blocks = [
            b for b in self.fitted().values() if any(n and self.params[n] in rest for n in b.layer)
        ]
        weights, biases = (
            [take(block, block.layer[role]) for block in blocks] for role in range(2)
        )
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
        state = super().state_dict()
        state.update(blocks={}, fallbacks=dict(self.fallbacks))
        for name, block in self.blocks.items():
            # Plain tuples, which load without running pickled code.
            stored = tuple(block.layer), block.tasks, block.a, block.g, tuple(block.factor)
            key = "low_rank_blocks" if block.is_low_rank else "blocks"
            state.setdefault(key, {})[name] = stored
            if block.transposed:
                state.setdefault("transposed", []).append(name)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state.get("blocks", {}) | state.get("low_rank_blocks", {})
        transposed = state.get("transposed", ())
        blocks = self._placed(
            [
                Block(Layer(*names), tasks, a, g, KroneckerFactor(*factor), name in transposed)
                for name, (names, tasks, a, g, factor) in sorted(stored.items())
            ]
        )
        super().load_state_dict(state)
        self.blocks, self.fallbacks = blocks, renamed(self.model, state["fallbacks"])

    def _placed(self, blocks: Collection[Block]) -> dict[str, Block]:
        """The blocks under their parameters' current names, and fitted to them."""
        names, placed = current_names(self.model, [n for b in blocks for n in b.layer if n]), {}
        for block in blocks:
            weight, bias = block.layer
            if weight not in names or (bias and bias not in names):
                raise ValueError(
                    f"the stored Fisher is of another model: it has {block.layer.name}"
                )
            layer = Layer(names[weight], bias and names[bias])
            placed[layer.name] = self._fitted_block(block._replace(layer=layer))
        return placed

    def _fitted_block(self, block: Block) -> Block:
        weight = self.params[block.layer.weight]
        shape = matrix_shape(weight, block.layer, block.transposed)
        if shape == block.shape and weight.device == block.a.device:
            return block
        return block.fitted(block.layer.name, shape, weight.device)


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
    length, wanted = (torch.linalg.vector_norm(t.detach(), dtype=dtype) for t in (grad, param))
    return grad.to(dtype) * torch.where(length > 0, wanted / length, 0)
