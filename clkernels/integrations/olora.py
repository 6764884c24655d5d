"""O-LoRA (Wang et al., 2023): a task's adapter is kept orthogonal to those of earlier tasks."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from clkernels.integrations.adapters import Lora, loras_of, trained_loras
from clkernels.objective.orthogonality import orthogonality_penalty


class OrthogonalLora:
    """Keeps a copy of every earlier A, so that its adapter may be merged or deleted."""

    def __init__(self) -> None:
        self.earlier: dict[str, list[Tensor]] = {}
        self.old: list[Tensor] = []
        self.new: list[Tensor] = []
        """The matrices A that train and have earlier ones in their layer."""

    def begin_task(self, model: nn.Module) -> None:
        if not self.earlier:  # The model may come with adapters that were trained elsewhere.
            self._keep(x for x in loras_of(model) if not x.up.requires_grad and x.up.any())
        loras = [x for x in loras_of(model) if x.down.requires_grad and x.layer in self.earlier]
        self.old = [torch.cat(self.earlier[lora.layer]).to(lora.down.device) for lora in loras]
        self.new = [lora.down for lora in loras]

    @torch.enable_grad()
    def add_to_grads_(self, weight: float | Tensor) -> None:
        if not self.new:
            return
        penalty = weight * orthogonality_penalty(self.old, [down.flatten(1) for down in self.new])
        # `backward` would call the hooks of DistributedDataParallel a second time.
        for down, grad in zip(self.new, torch.autograd.grad(penalty, self.new), strict=True):
            down.grad = grad if down.grad is None else down.grad.add_(grad)

    def end_task(self, model: nn.Module) -> None:
        self._keep(trained_loras(model))
        self.old, self.new = [], []

    def _keep(self, loras: Iterable[Lora]) -> None:
        for lora in loras:
            rows = lora.down.detach().flatten(1).to("cpu", torch.float32, copy=True)
            self.earlier.setdefault(lora.layer, []).append(rows)

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {layer: list(kept) for layer, kept in self.earlier.items()}

    def load_state_dict(self, state: Mapping[str, list[Tensor]]) -> None:
        self.earlier = {layer: [rows.cpu() for rows in kept] for layer, kept in state.items()}
