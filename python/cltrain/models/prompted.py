"""A frozen ViT with a pool of prompts, and the pools of L2P and DualPrompt."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck


class Prompted(nn.Module):
    """The pool maps a sample's query, its features without prompts, to its prefixes."""

    def __init__(self, backbone: ck.nn.PrefixViT, pool: nn.Module, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.pool = pool
        self.head = nn.Linear(backbone.width, classes)

    @torch.no_grad()
    def queries(self, inputs: Tensor) -> Tensor:
        return self.backbone(inputs)

    def forward(self, inputs: Tensor, queries: Tensor | None = None) -> Tensor:
        prefixes = self.pool(self.queries(inputs) if queries is None else queries)
        return self.head(self.backbone(inputs, prefixes))


def _uniform(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.rand(shape))


def _cosines(queries: Tensor, keys: Tensor) -> Tensor:
    return ck.etf_logits(queries, F.normalize(keys))


class BestKeysPool(nn.Module):
    """L2P: each sample takes the prompts of its best keys, in the first block."""

    def __init__(self, width: int, components: int, length: int, chosen: int) -> None:
        super().__init__()
        self.chosen = chosen
        self.keys = _uniform(components, width)
        self.prompts = _uniform(components, length, width)

    def forward(self, queries: Tensor) -> Mapping[int, Tensor]:
        best = _cosines(queries, self.keys.detach()).topk(self.chosen).indices
        # All of their key halves, then all of their value halves.
        halves = self.prompts.index_select(0, best.flatten()).unflatten(0, best.shape)
        return {0: halves.unflatten(2, (2, -1)).transpose(1, 2).flatten(1, 3)}

    def key_loss(self, queries: Tensor) -> Tensor:
        return (1 - _cosines(queries, self.keys).topk(self.chosen).values).mean()


class DualPool(nn.Module):
    """DualPrompt: a shared prompt in the first blocks, then the task's own in the next ones."""

    def __init__(self, width: int, tasks: int, shared: tuple[int, int], per_task: tuple[int, int]):
        """`shared` and `per_task` are each a number of blocks and a length."""
        super().__init__()
        self.task = 0
        self.keys = _uniform(tasks, width)
        self.shared = _uniform(*shared, width)
        # Checkpoints hold the tasks' prompts under this name.
        self.own = _uniform(tasks, *per_task, width)

    @torch.no_grad()
    def extend_tasks(self, tasks: int) -> None:
        """Adds a key and a prompt for each further task."""
        for param in (self.keys, self.own):
            new = _uniform(tasks - len(param), *param.shape[1:]).to(param)
            param.set_(torch.cat([param, new]))  # type: ignore[call-overload]

    def forward(self, queries: Tensor) -> Mapping[int, Tensor]:
        if self.training:
            chosen = self.own[self.task].expand(queries.shape[0], -1, -1, -1)
        else:
            chosen = self.own[_cosines(queries, self.keys[: self.task + 1].detach()).argmax(1)]
        shared = self.shared.expand(queries.shape[0], -1, -1, -1)
        return dict(enumerate([*shared.unbind(1), *chosen.unbind(1)]))

    def key_loss(self, queries: Tensor) -> Tensor:
        return (1 - _cosines(queries, self.keys[self.task, None])).mean()
