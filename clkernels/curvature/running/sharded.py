"""The diagonal Fisher of a model under FSDP2, of which each rank keeps and uses its own shard."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clkernels import distributed, sharding
from clkernels.curvature.batches import Batches
from clkernels.curvature.diagonal import DiagonalCollector
from clkernels.curvature.per_sample.fisher_pass import sweep
from clkernels.curvature.running.diagonal import RunningDiagonal, Step, check_finite, fit
from clkernels.curvature.samples import Estimate
from clkernels.ops.ascent import fisher_ascent_


class RunningSharded(RunningDiagonal):
    """Its Fisher holds DTensors that are placed as the parameters are."""

    is_sharded = True

    def __init__(
        self, model: nn.Module, estimate: Estimate, decay: float, group: distributed.Group
    ) -> None:
        if group is not None:
            raise ValueError("a sharded model brings its own process group: leave group out")
        self.mesh = sharding.mesh_of(model)
        super().__init__(model, estimate, decay, None)

    @property
    def group(self) -> distributed.Group:
        return self.mesh.get_group() if self.mesh.ndim == 1 else dist.group.WORLD

    @torch.inference_mode(False)
    def update(self, batches: Batches, generator: torch.Generator | None) -> None:
        """A sample's gradient is squared before any sum over ranks, which FSDP's backward makes.

        So each rank measures its own batches on a whole copy, and then keeps its shard of the mean.
        """
        with sharding.gathered_whole(self.model):
            whole, samples = self._measure(batches, generator)
        distributed.average_(whole.values(), samples, self.group)
        check_finite(whole)
        self.add_diagonal(
            {name: sharding.shard_of(whole.pop(name), self.params[name]) for name in list(whole)}
        )
        sums = [float(shard.sum()) for shard in sharding.local(self.fisher.values())]
        total = sum(distributed.gathered(sum(sums), self.mesh.get_group(self.mesh.ndim - 1)))
        self.note(total / max(1, sum(map(Tensor.numel, self.fisher.values()))), samples)

    def _measure(
        self, batches: Batches, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], int]:
        params: dict[str, Tensor] = {
            name: param for name, param in self.model.named_parameters() if param.requires_grad
        }
        if not params:
            return {}, 0
        collector = DiagonalCollector(params)
        count = sweep(self.model, params, batches, self.estimate, generator, collector)
        return collector.means(params, count), count

    @torch.no_grad()
    def ascend(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        step: Step,
        rng: Tensor,
        saved: Sequence[Tensor] | None = None,
    ) -> None:
        sharding.reshard(self.model)
        fishers = sharding.local(map(self.fisher_of, params))
        params, grads = sharding.local(params), sharding.local(grads)
        # Each shard has a key of its own, and replicas of a shard have the same.
        shard_rng = rng.clone()
        shard_rng[0] += self.mesh.get_local_rank(self.mesh.ndim - 1)
        if step.normalize:
            grads = self._normalized(params, grads, step.temperature, shard_rng)
            step = step._replace(temperature=0.0, normalize=False)
        saved = None if saved is None else sharding.local(saved)
        fisher_ascent_(params, grads, fishers, rng=shard_rng, saved=saved, **step._asdict())
        rng[1] = shard_rng[1]

    def _normalized(
        self, params: list[Tensor], grads: list[Tensor], temperature: float | Tensor, rng: Tensor
    ) -> list[Tensor]:
        """‖θ‖·g/‖g‖ + √τ·ξ with the norms of whole tensors, where the op would take a shard's."""
        dtypes = [torch.promote_types(param.dtype, torch.float32) for param in params]
        norms = [
            torch.linalg.vector_norm(tensor, dtype=dtype).double()
            for tensor, dtype in zip([*params, *grads], dtypes * 2, strict=True)
        ]
        of_params, of_grads = (
            sharding.summed(torch.stack(norms).square(), self.mesh).sqrt().chunk(2)
        )
        noise = [torch.zeros_like(p, dtype=dtype) for p, dtype in zip(params, dtypes, strict=True)]
        if temperature:  # With these arguments the op adds ξ alone.
            zeros = list(map(torch.zeros_like, noise))
            fisher_ascent_(noise, zeros, zeros, lr=0.5, damping=1.0, temperature=1.0, rng=rng)
        return [
            torch.where(b > 0, xi.mul_(math.sqrt(temperature)).add_(grad.to(xi) * (a / b)), 0)
            for xi, grad, a, b in zip(noise, grads, of_params, of_grads, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """It has zeros for what is not measured yet, as a checkpoint is loaded into its tensors."""
        sharding.reshard(self.model)
        unmeasured = {
            name: fit(name, None, param)
            for name, param in self.model.named_parameters()
            if param.requires_grad and name not in self.fisher
        }
        return super().state_dict() | {"fisher": self.fisher | unmeasured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state | {"fisher": self.placed(state["fisher"])})

    def placed(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Shards those of the parameters' stored tensors that are whole."""
        sharding.reshard(self.model)
        params = dict(self.model.named_parameters())
        return {
            name: tensor
            if hasattr(tensor, "to_local") or name not in params
            else sharding.shard_of(tensor, params[name])
            for name, tensor in stored.items()
        }
