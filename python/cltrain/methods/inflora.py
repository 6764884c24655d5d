"""InfLoRA (Liang and Li, 2024)."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain import FEATURE_BATCH, InputError, Strategy, StrategyContext, Task
from cltrain.methods.shared import VIT, blocks_of, heads
from cltrain.options import Count, Share


class InfLoRA(Strategy):
    """Low-rank adapters that old tasks' inputs do not reach.

    Each task adds B·A to the key and value weights of a frozen ViT. A is fixed: it spans the main
    directions of the task's inputs that lie outside a basis of the earlier tasks' inputs.
    """

    @dataclass(frozen=True)
    class Options(heads.StartOptions):
        rank: Count = 10
        """The rank of each task's adapters."""
        energy: Share = 0.95
        """The share of the first task's inputs that the basis must hold. It rises toward 1."""

    name = "inflora"
    capture_blocker = None
    accepts = ()
    own_head = True
    takes_texts = False
    relearns_classes = False
    defaults = {
        "model": VIT,
        "optimizer": "adam",
        "lr": 5e-4,
        "schedule": "cosine",
        "heads": "per-task",
    }
    ops = ("project_keys",)

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        blocks, head = blocks_of(self.model, "inflora"), self.network.linear_head()
        if options.rank > head.in_features or head.out_features < sum(context.task_sizes):
            raise InputError("inflora needs an output for each class, and a rank within the width")
        self.model.requires_grad_(False)
        head.requires_grad_(True)
        self.network.keeps_eval_mode = True
        for block in blocks:
            block.attn.qkv = LowRankKeysAndValues(block.attn.qkv, options.rank)
        self.layers: list[LowRankKeysAndValues] = [block.attn.qkv for block in blocks]
        self.bases = [layer.down[:0].clone() for layer in self.layers]

    @torch.no_grad()
    def second_moments(self, task: Task) -> list[Tensor]:
        """For each block, the mean of x·xᵀ over the tokens that enter its attention."""
        sums = [layer.down.new_zeros(2 * layer.down.shape[1:]) for layer in self.layers]

        def add(total: Tensor, _layer: Any, inputs: tuple[Tensor]) -> None:
            tokens = inputs[0].flatten(0, -2)
            total.addmm_(tokens.T, tokens, alpha=1 / (len(task.train) * inputs[0].shape[1]))

        self.model.eval()
        with contextlib.ExitStack() as hooks:
            for layer, total in zip(self.layers, sums, strict=True):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(add, total)))
            for inputs, _ in task.train.batches(FEATURE_BATCH):
                self.network(self.transform.plain(inputs))
        return sums

    @torch.no_grad()
    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.clear()  # Momentum would go on moving the last task's rows of the head.
        for layer, basis, moments in zip(
            self.layers, self.bases, self.second_moments(task), strict=True
        ):
            rows = torch.linalg.svd(ck.project_keys(moments, basis).cpu().double())[2]
            # If fewer directions are left than the rank, the last vectors lie in the basis.
            rows = ck.project_keys(rows[: self.options.rank].to(basis), basis)
            is_free = rows.norm(dim=1, keepdim=True) > 0.1
            layer.down.copy_(F.normalize(rows) * is_free / 3**0.5)
        if self.options.warm_start:
            heads.set_to_means(self.network.linear_head(), task, self.features(task.train))

    def end_task(self, task: Task) -> None:
        for layer in self.layers:
            layer.merge()
        least = self.options.energy
        energy = least + (1 - least) * self.tasks_done / self.context.tasks
        pairs = zip(self.bases, self.second_moments(task), strict=True)
        self.bases = [ck.extend_basis(basis, moments, energy=energy) for basis, moments in pairs]

    def state_dict(self) -> dict[str, Any]:
        return {"bases": self.bases}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bases = state["bases"]


class LowRankKeysAndValues(nn.Module):
    """An attention's projection, with B·A added to the weights of its keys and values."""

    down: Tensor

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.register_buffer("down", base.weight.new_zeros(rank, base.in_features))
        self.up = nn.Parameter(base.weight.new_zeros(2 * base.out_features // 3, rank))

    def forward(self, tokens: Tensor) -> Tensor:
        added = F.linear(F.linear(tokens, self.down), self.up)
        return self.base(tokens) + F.pad(added, (len(self.up) // 2, 0))

    @torch.no_grad()
    def merge(self) -> None:
        """Moves B·A into the frozen weights, and sets B to zero."""
        self.base.weight[len(self.up) // 2 :] += self.up @ self.down
        self.up.zero_()
