"""CODA-Prompt (Smith et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch

import clkernels as ck
from cltrain import InputError, StrategyContext, Task
from cltrain.methods.shared import PromptStrategy, StartOptions
from cltrain.options import Count, Even


class CODAPrompt(PromptStrategy):
    """CODA-Prompt: a mix of all prompts.

    A sample's prompt is a weighted sum of all components, and each task trains its share of them.
    """

    @dataclass(frozen=True)
    class Options(StartOptions):
        components: Count = 100
        """Components in a layer's pool, split evenly over the tasks."""
        length: Even = 8
        """A prompt's length: half for the keys, half for the values."""
        layers: Count = 5
        """The first blocks, which get prompts."""

    name = "coda"
    capture_blocker = None
    ops: Sequence[str] = "prompt_mix", "prompt_mix_backward", "project_keys"
    with_attention = True

    def __init__(self, context: StrategyContext, options: Options) -> None:
        def pool(width: int) -> ck.nn.PromptPool:
            return ck.nn.PromptPool(
                width,
                len(context.task_sizes),
                layers=options.layers,
                components=options.components,
                length=options.length,
                attention=self.with_attention,
                generator=context.generator,
            )

        super().__init__(context, options, options.layers, pool)
        self.pool = cast(ck.nn.PromptPool, self.model.pool)

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        # Each new task gets as many components as the earlier ones had.
        self.pool.tasks = self.context.tasks

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        if task.index > self.pool.task:
            try:
                self.pool.next_task(generator=self.context.generator)
            except RuntimeError as error:
                raise InputError(f"task {task.index + 1} cannot start: {error}") from error
        super().begin_task(task, optimizer)
