from typing import Any, cast

import torch

from cltrain.config.options import DualPromptOptions
from cltrain.data.tasks import Task
from cltrain.methods.prompt.base import KeyTerm, PromptStrategy
from cltrain.models.prompted import DualPool
from cltrain.strategy.base import Setting
from cltrain.strategy.terms import Term


class DualPrompt(PromptStrategy):
    """DualPrompt (Wang et al., 2022): a shared prompt, and one a task that its key selects."""

    def __init__(self, setting: Setting, options: DualPromptOptions) -> None:
        shared = options.shared_layers, options.shared_length
        own, tasks = (options.layers, options.length), len(setting.task_sizes)
        super().__init__(
            setting, options, shared[0] + own[0], lambda width: DualPool(width, tasks, shared, own)
        )
        self.pool = cast(DualPool, self.model.pool)

    def terms(self) -> list[Term]:
        return [KeyTerm(self.pool, self.options.key_weight)]

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        super().make_room(sizes, tasks, optimizer)
        self.pool.make_room(tasks)

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.pool.task = task.index
        super().begin_task(task, optimizer)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"task": self.pool.task}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.pool.task = state["task"]
