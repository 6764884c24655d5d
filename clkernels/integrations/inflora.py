"""InfLoRA (Liang and Li, 2024): an adapter reads only directions that no earlier task used."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels import distributed
from clkernels.analysis.preserve_state import unnoticed
from clkernels.curvature.batches import Batches, Forward, outputs_of, read_batches
from clkernels.integrations.adapters import trained_loras
from clkernels.nn.basis import extend_basis
from clkernels.ops.projection import project_keys


class ProjectedLora:
    """Sets A to the main directions of a task's inputs outside a basis Q. Only B trains: BAQ = 0.

    Args:
        energy: the share of each ended task's inputs that the basis must hold.
    """

    def __init__(self, energy: float, forward: Forward | None) -> None:
        self.energy, self.forward = energy, forward
        self.bases: dict[str, Tensor] = {}

    def freeze(self, model: nn.Module) -> None:
        for lora in trained_loras(model):
            if lora.down.dim() != 2 or lora.adapter in getattr(lora.module, "lora_embedding_A", ()):
                raise ValueError(f"inflora needs linear layers, and {lora.layer} is none")
            lora.down.requires_grad_(False)

    @torch.no_grad()
    def begin_task(self, model: nn.Module, batches: Batches, group: distributed.Group) -> None:
        if any(lora.up.any() for lora in trained_loras(model)):
            raise ValueError("inflora sets A, so B must start at zero: give it a fresh adapter")
        moments = self._second_moments(model, batches, group)
        for lora in trained_loras(model):
            basis = self.bases.get(lora.layer, moments[lora.layer][:0]).to(lora.down.device)
            rows = torch.linalg.svd(project_keys(moments[lora.layer], basis).cpu().double())[2]
            # If fewer directions are left than the rank, the last vectors lie in the basis.
            rows = project_keys(rows[: len(lora.down)].to(basis), basis)
            rows = F.normalize(rows) * (rows.norm(dim=1, keepdim=True) > 0.1) / 3**0.5
            lora.down.zero_()[: len(rows)] = distributed.first(rows, group)

    def end_task(self, model: nn.Module, batches: Batches, group: distributed.Group) -> None:
        for layer, moments in self._second_moments(model, batches, group).items():
            basis = extend_basis(self.bases.get(layer), moments.cpu(), energy=self.energy)
            self.bases[layer] = distributed.first(basis, group)

    def _second_moments(
        self, model: nn.Module, batches: Batches, group: distributed.Group
    ) -> dict[str, Tensor]:
        """For each layer, the mean of x·xᵀ over its inputs that are not padding."""
        loras = {lora.layer: lora for lora in trained_loras(model)}
        sums = {
            layer: lora.down.new_zeros(2 * lora.down.shape[1:], dtype=torch.float32)
            for layer, lora in loras.items()
        }
        counts, mask = dict.fromkeys(loras, 0), None

        def add(layer: str, _module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            tokens = inputs[0]
            if mask is not None and mask.shape == tokens.shape[:-1]:
                tokens = tokens[mask != 0]
            tokens = tokens.flatten(0, -2).float()
            sums[layer].addmm_(tokens.T, tokens)
            counts[layer] += len(tokens)

        with unnoticed(model) as precision, torch.no_grad(), contextlib.ExitStack() as hooks:
            for layer, lora in loras.items():
                hook = functools.partial(add, layer)
                hooks.enter_context(lora.module.register_forward_pre_hook(hook))
            for batch in read_batches(batches, next(model.parameters()).device, self.forward):
                inputs = batch.content if self.forward else batch.content[0]
                mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
                precision.run(functools.partial(outputs_of, model, batch, self.forward))
        for layer, total in sums.items():
            if not counts[layer]:
                raise ValueError(f"inflora found no input of {layer} in the task's batches")
            distributed.average_([total.div_(counts[layer])], counts[layer], group)
        return sums

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.bases)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.bases = {layer: basis.cpu() for layer, basis in state.items()}
