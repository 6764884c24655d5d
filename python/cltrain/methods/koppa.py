"""KOPPA (arXiv 2311.15414)."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

import torch

from cltrain import StrategyContext, Task
from cltrain.methods import CODAPrompt, OVAPlugin
from cltrain.options import Count, Share


class KOPPA(CODAPrompt):
    """Orthogonal keys and a one-versus-all router.

    A task's keys are orthogonal to past tasks' queries, so old samples keep their prompts.
    """

    @dataclass(frozen=True)
    class Options(OVAPlugin.Options, CODAPrompt.Options):
        projection: bool = True
        """Keep new keys orthogonal to past tasks' queries."""
        look_ahead: Share = 0.75
        """The share of a task's epochs in which its keys train."""
        energy: Share = 0.975
        """The share of a task's queries' squared norm that the basis must hold."""
        queries: Count = 200
        """Queries of a task that extend the basis."""
        basis_update: Literal["residual", "svd"] = "residual"
        """residual keeps the old basis. svd is the paper's SVD of it and the queries together."""

    name = "koppa"
    capture_blocker = None
    accepts = ()
    ops = *CODAPrompt.ops, *OVAPlugin.ops
    with_attention = False

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.plugins.append(OVAPlugin(self, options))

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        if self.options.projection and epoch >= self.options.look_ahead * epochs:
            self.pool.freeze_keys()

    def graph_key(self) -> Hashable:
        return self.pool.keys_frozen

    def end_task(self, task: Task) -> None:
        if self.options.projection:
            rows = torch.randperm(len(task.train), generator=self.context.generator)
            queries = self.queries(task.train)[rows[: self.options.queries]]
            self.pool.protect(queries, energy=self.options.energy, update=self.options.basis_update)
