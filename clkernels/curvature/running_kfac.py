"""Kronecker factors that are summed over tasks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature import kfac
from clkernels.curvature.running import Counted, RunningDiagonal, Step, check_finite, mean_of
from clkernels.curvature.samples import Batches
from clkernels.ops.kfac import KroneckerFactor, kfac_ascent_, kronecker_factor

CURVATURES = ("diagonal", "kfac", "ekfac")


def running_curvature(
    model: nn.Module, curvature: str, kind: str, decay: float, group: distributed.Group
) -> RunningDiagonal:
    if curvature not in CURVATURES:
        raise ValueError(f"unknown curvature {curvature!r}: choose {', '.join(CURVATURES)}")
    if curvature == "diagonal":
        return RunningDiagonal(model, kind, decay, group)
    return RunningKFAC(model, kind, decay, group, corrected=curvature == "ekfac")


class Block(NamedTuple):
    """One layer's Fisher: tasks·G ⊗ A. The factors are means, as two sums would grow as T²."""

    layer: kfac.Layer
    tasks: float
    a: Tensor
    g: Tensor
    factor: KroneckerFactor


class RunningKFAC(RunningDiagonal):
    """What has no factors, as all has before the first update, takes the diagonal's step."""

    def __init__(
        self,
        model: nn.Module,
        kind: str,
        decay: float,
        group: distributed.Group,
        *,
        corrected: bool,
    ) -> None:
        super().__init__(model, kind, decay, group)
        self.corrected = corrected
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
            bases = {name: block.factor[:2] for name, block in blocks.items()}
            moments = kfac.ekfac_scales(
                self.model, counted, new.layers, bases, self.kind, generator, self.group
            )
            check_finite(moments)
            for name, block in blocks.items():
                if name in old:
                    moments[name] += distributed.first(
                        self.decay * _in_basis(block.factor, old[name].factor), self.group
                    )
                blocks[name] = block._replace(factor=block.factor._replace(scales=moments[name]))
        for name in old.keys() - blocks.keys():  # frozen for now
            faded = old[name].factor._replace(scales=self.decay * old[name].factor.scales)
            blocks[name] = old[name]._replace(tasks=self.decay * old[name].tasks, factor=faded)
        self.blocks, self.fallbacks = dict(sorted(blocks.items())), new.fallbacks
        self.add_diagonal(new.diagonal)
        scales = [block.factor.scales for block in blocks.values()]
        self.note(mean_of([*self.fisher.values(), *scales]), counted.samples)

    def _merged(self, layer: kfac.Layer, a: Tensor, g: Tensor, old: Block | None) -> Block:
        tasks = 1.0 if old is None else self.decay * old.tasks + 1
        if old is not None:
            a, g = old.a.lerp(a, 1 / tasks), old.g.lerp(g, 1 / tasks)
        # Eigenvectors are not unique, and other ones would turn the same noise another way.
        factor = (distributed.first(part, self.group) for part in kronecker_factor(a, tasks * g))
        return Block(layer, tasks, a, g, KroneckerFactor(*factor))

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
            if shape != block.factor.scales.shape or weight.device != block.a.device:
                self.blocks[name] = _fit(name, block, shape, weight.device)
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
        )
        if rest:
            super().ascend(list(rest), list(rest.values()), step, rng)
        return None

    def state_dict(self) -> dict[str, Any]:
        # Plain tuples, which load without running pickled code.
        blocks = {n: (tuple(b.layer), *b[1:4], tuple(b.factor)) for n, b in self.blocks.items()}
        return super().state_dict() | {"blocks": blocks, "fallbacks": dict(self.fallbacks)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        params, blocks = dict(self.model.named_parameters()), {}
        for name, (names, tasks, a, g, factor) in state.get("blocks", {}).items():
            if any(own is not None and own not in params for own in names):
                raise ValueError(f"the stored Fisher is of another model: it has {name}")
            block = Block(kfac.Layer(*names), tasks, a, g, KroneckerFactor(*factor))
            shape = kfac.matrix_shape(block.layer, params)
            blocks[name] = _fit(name, block, shape, params[block.layer.weight].device)
        super().load_state_dict(state)
        self.blocks, self.fallbacks = blocks, dict(state["fallbacks"])


def _in_basis(new: KroneckerFactor, old: KroneckerFactor) -> Tensor:
    """The diagonal that the old Fisher has in the new eigenbasis."""
    left, right = new.g_vectors.T @ old.g_vectors, old.a_vectors.T @ new.a_vectors
    return left.square_() @ old.scales @ right.square_()


def _at_its_norm(param: Tensor, grad: Tensor) -> Tensor:
    dtype = torch.promote_types(param.dtype, torch.float32)
    own, theirs = (torch.linalg.vector_norm(t.detach(), dtype=dtype) for t in (grad, param))
    return grad.to(dtype) * torch.where(own > 0, theirs / own, 0)


def _fit(name: str, block: Block, shape: tuple[int, int], device: torch.device) -> Block:
    height, width = block.factor.scales.shape
    if shape[1] != width or shape[0] < height:
        raise ValueError(
            f"{name} is {shape[0]} × {shape[1]}, but its factors are for {height} × {width}; "
            "a factored layer may only gain outputs"
        )
    new = shape[0] - height
    a, g, a_vectors, g_vectors, scales = (t.to(device) for t in (block.a, block.g, *block.factor))
    g_vectors = torch.block_diag(g_vectors, torch.eye(new, dtype=g_vectors.dtype, device=device))
    factor = KroneckerFactor(a_vectors, g_vectors, F.pad(scales, (0, 0, 0, new)))
    return block._replace(a=a, g=F.pad(g, (0, new, 0, new)), factor=factor)
