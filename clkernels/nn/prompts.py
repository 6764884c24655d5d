"""The prompt pool of CODA-Prompt and KOPPA."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels import distributed
from clkernels.nn.basis import extend_basis
from clkernels.nn.buffers import Growing
from clkernels.ops.projection import project_keys
from clkernels.ops.prompts import prompt_mix


class PromptPool(Growing):
    """Maps queries [B, d] to prefixes [layers, B, length, d]. Each task trains its own components.

    Only the current task's are parameters. The earlier ones are buffers, which neither momentum
    nor weight decay can move.

    With `attention`, and without `protect`, it is the pool of CODA-Prompt. `next_task` raises once
    the basis fills the space. It loads a state dict from any task.

    Args:
        width: d.
        tasks: each gets `components // tasks` components.
        attention: whether each component weighs the query's dimensions, as in CODA-Prompt.
    """

    growing: ClassVar[Mapping[str, int]] = {
        "basis": 0,
        "frozen_keys": 1,
        "frozen_prompts": 1,
        "frozen_attention": 1,
    }
    basis: Tensor
    frozen_keys: Tensor
    frozen_prompts: Tensor
    frozen_attention: Tensor

    def __init__(
        self,
        width: int,
        tasks: int,
        *,
        layers: int = 5,
        components: int = 100,
        length: int = 8,
        attention: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if min(width, tasks, layers, length) < 1:
            raise ValueError("width, tasks, layers and length must each be at least 1")
        if components < tasks:
            raise ValueError(
                f"a pool of {components} components is too small for {tasks} tasks: each task "
                "needs at least one"
            )
        self.tasks = tasks
        share = components // tasks
        self.keys = nn.Parameter(torch.empty(layers, share, width))
        self.prompts = nn.Parameter(torch.empty(layers, share, length, width))
        self.attention = nn.Parameter(torch.empty(layers, share, width)) if attention else None
        self.register_buffer("basis", torch.empty(0, width))
        self.register_buffer("frozen_keys", torch.empty(layers, 0, width))
        self.register_buffer("frozen_prompts", torch.empty(layers, 0, length, width))
        self.register_buffer("frozen_attention", torch.empty(layers, 0, width))
        self._start_components(generator)

    @property
    def task(self) -> int:
        """The current task, counted from 0."""
        return self.frozen_prompts.shape[1] // self.prompts.shape[1]

    @property
    def keys_frozen(self) -> bool:
        return self.frozen_keys.shape[1] > self.frozen_prompts.shape[1]

    def forward(self, queries: Tensor) -> Tensor:
        keys, basis = self.frozen_keys, None
        if not self.keys_frozen:
            keys, basis = torch.cat([keys, self.keys], 1), self.basis if len(self.basis) else None
        attention = None
        if self.attention is not None:
            attention = torch.cat([self.frozen_attention, self.attention], 1)
        prompts, frozen = torch.cat([self.frozen_prompts, self.prompts], 1), self.frozen_prompts
        return prompt_mix(
            queries, keys, prompts, basis=basis, attention=attention, frozen=frozen.shape[1]
        )

    @torch.inference_mode(False)
    @torch.no_grad()
    def freeze_keys(self) -> None:
        """Projects this task's keys off the basis for good. Its prompts go on training."""
        if self.keys_frozen:
            return
        keys = self.keys.to(torch.promote_types(self.keys.dtype, torch.float32))
        keys = project_keys(project_keys(keys, self.basis), self.basis)  # twice, against rounding
        self.frozen_keys = torch.cat([self.frozen_keys, keys.to(self.frozen_keys)], 1)
        self.keys.grad = None

    @torch.inference_mode(False)
    def protect(
        self,
        queries: Tensor,
        *,
        energy: float = 0.975,
        update: str = "residual",
        group: distributed.Group = None,
    ) -> None:
        """Ends a task: freezes its keys, and keeps later ones orthogonal to its queries [n, d]."""
        basis = extend_basis(self.basis, queries, energy=energy, update=update, group=group)
        self.freeze_keys()
        self.basis = basis.to(self.basis)

    @torch.inference_mode(False)
    @torch.no_grad()
    def next_task(
        self,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        generator: torch.Generator | None = None,
        group: distributed.Group = None,
    ) -> None:
        """Freezes this task's components and starts the next ones, without momentum."""
        if self.task + 1 >= self.tasks:
            raise RuntimeError(
                f"the pool was made for {self.tasks} tasks, and has no more components"
            )
        if len(self.basis) >= self.basis.shape[1]:
            raise RuntimeError(
                f"the basis of past queries fills all {len(self.basis)} dimensions, so no new key "
                "can be orthogonal to it: lower the energy"
            )
        self.freeze_keys()
        self.frozen_prompts = torch.cat([self.frozen_prompts, self.prompts], 1)
        if self.attention is not None:
            self.frozen_attention = torch.cat([self.frozen_attention, self.attention], 1)
        self._start_components(generator)
        for param in self.parameters():
            param.copy_(distributed.first(param, group))
            param.grad = None
            if optimizer is not None:
                optimizer.state.pop(param, None)

    def extra_repr(self) -> str:
        layers, share, length, width = self.prompts.shape
        return f"{width=}, task={self.task + 1}/{self.tasks}, {layers=}, {share=}, {length=}"

    @torch.no_grad()
    def _start_components(self, generator: torch.Generator | None) -> None:
        """Random, and orthonormal to all others for as long as the space has room."""
        for name, param in self.named_parameters():
            if param.is_meta:
                continue
            old = getattr(self, f"frozen_{name}").flatten(2).cpu().double()
            device = "cpu" if generator is None else generator.device
            draws = torch.randn(param.flatten(2).shape, generator=generator, device=device)
            new = F.normalize(draws.cpu().double(), dim=2)
            orthonormal = torch.linalg.qr(torch.cat([old, new], 1).mT).Q.mT[:, old.shape[1] :]
            new[:, : orthonormal.shape[1]] = orthonormal
            param.copy_(new.view(param.shape))
