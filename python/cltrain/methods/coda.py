from typing import cast

import torch

import clkernels as ck
from cltrain.config.options import PoolOptions
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.methods.prompt.base import PromptStrategy
from cltrain.strategy.base import Setting


class CODAPrompt(PromptStrategy):
    """CODA-Prompt (Smith et al., 2023): all components are mixed, and a task trains its share."""

    with_attention = True

    def __init__(self, setting: Setting, options: PoolOptions) -> None:
        def pool(width: int) -> ck.nn.PromptPool:
            return ck.nn.PromptPool(
                width,
                len(setting.task_sizes),
                layers=options.layers,
                components=options.components,
                length=options.length,
                attention=self.with_attention,
                generator=setting.generator,
            )

        super().__init__(setting, options, options.layers, pool)
        self.pool = cast(ck.nn.PromptPool, self.model.pool)

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        super().make_room(sizes, tasks, optimizer)
        self.pool.tasks = tasks  # each gets as many components as the earlier ones had

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        if task.index > self.pool.task:
            try:
                self.pool.next_task(generator=self.setting.generator)
            except RuntimeError as error:
                raise InputError(f"task {task.index + 1} cannot start: {error}") from error
        super().begin_task(task, optimizer)
