"""DualPrompt (Wang et al., 2022)."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F

from cltrain.data.tasks import Task
from cltrain.methods.shared.heads import StartOptions
from cltrain.methods.shared.prompts import PromptStrategy, key_term
from cltrain.models.prompted import DualPool
from cltrain.options.fields import Count, Even, Size, Weight
from cltrain.strategy.base import StrategyContext
from cltrain.strategy.terms import LossTerm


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
