"""DualPrompt (Wang et al., 2022)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cltrain import LossTerm, StrategyContext, Task
from cltrain.methods.shared import (
    PromptStrategy,
    StartOptions,
    key_cosines,
    key_term,
    uniform_parameter,
)
from cltrain.options import Count, Even, Size, Weight


class DualPrompt(PromptStrategy):
    """A shared prompt, and one for each task.

    At test time a sample takes the prompt of the task whose key is nearest to its query.
    """

    @dataclass(frozen=True)
    class Options(StartOptions):
        shared_layers: Size = 2
        """The first blocks, which get the shared prompt."""
        shared_length: Even = 6
        """The shared prompt's length."""
        layers: Count = 3
        """The next blocks, which get a task's own prompt."""
        length: Even = 20
        """A prompt's length: half for the keys, half for the values."""
        key_weight: Weight = 1.0
        """Weight of the pull of the chosen keys toward the query."""

    name = "dualprompt"
    capture_blocker = None

    def __init__(self, context: StrategyContext, options: Options) -> None:
        shared = options.shared_layers, options.shared_length
        per_task, tasks = (options.layers, options.length), len(context.task_sizes)
        super().__init__(
            context,
            options,
            shared[0] + per_task[0],
            lambda width: DualPool(width, tasks, shared, per_task),
        )
        self.pool = cast(DualPool, self.model.pool)
        if options.warm_start:  # Prompts between 0 and 1 spoil the features before any training.
            for prompts in (self.pool.shared, self.pool.own):
                prompts.detach().sub_(0.5).mul_(0.1)

    def terms(self) -> list[LossTerm]:
        return [key_term(self.pool, self.options.key_weight)]

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        self.pool.extend_tasks(self.context.tasks)

    @torch.no_grad()
    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.pool.task = task.index
        if self.options.warm_start:
            # With prompts that start alike, a sample that takes the wrong one loses little.
            self.pool.own[task.index] = self.pool.own[max(0, task.index - 1)]
            key, mean = self.pool.keys[task.index], F.normalize(self.queries(task.train)).mean(0)
            key.copy_(key.norm() * F.normalize(mean, dim=0))
        super().begin_task(task, optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.pool.task}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pool.task = state["task"]


class DualPool(nn.Module):
    """A shared prompt in the first blocks, then the task's own in the next ones."""

    def __init__(self, width: int, tasks: int, shared: tuple[int, int], per_task: tuple[int, int]):
        """`shared` and `per_task` are each a number of blocks and a length."""
        super().__init__()
        self.task = 0
        self.keys = uniform_parameter(tasks, width)
        self.shared = uniform_parameter(*shared, width)
        # Checkpoints hold the tasks' prompts under this name.
        self.own = uniform_parameter(tasks, *per_task, width)

    @torch.no_grad()
    def extend_tasks(self, tasks: int) -> None:
        """Adds a key and a prompt for each further task."""
        for param in (self.keys, self.own):
            new = uniform_parameter(tasks - len(param), *param.shape[1:]).to(param)
            param.set_(torch.cat([param, new]))  # type: ignore[call-overload]

    def forward(self, queries: Tensor) -> Mapping[int, Tensor]:
        if self.training:
            chosen = self.own[self.task].expand(queries.shape[0], -1, -1, -1)
        else:
            chosen = self.own[key_cosines(queries, self.keys[: self.task + 1].detach()).argmax(1)]
        shared = self.shared.expand(queries.shape[0], -1, -1, -1)
        return dict(enumerate([*shared.unbind(1), *chosen.unbind(1)]))

    def key_loss(self, queries: Tensor) -> Tensor:
        return (1 - key_cosines(queries, self.keys[self.task, None])).mean()
