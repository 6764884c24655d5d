from collections.abc import Hashable

import torch

from cltrain.config.options import KOPPAOptions
from cltrain.data.tasks import Task
from cltrain.methods.coda import CODAPrompt
from cltrain.methods.ova import OVAPlugin
from cltrain.strategy.base import Setting


class KOPPA(CODAPrompt):
    """KOPPA (arXiv 2311.15414): new keys are orthogonal to past queries, and an OVA head routes."""

    options: KOPPAOptions
    with_attention = False

    def __init__(self, setting: Setting, options: KOPPAOptions) -> None:
        super().__init__(setting, options)
        self.plugins.append(OVAPlugin(self, options))

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        if self.options.projection and epoch >= self.options.look_ahead * epochs:
            self.pool.freeze_keys()

    def phase(self) -> Hashable:
        return self.pool.keys_frozen

    def end_task(self, task: Task) -> None:
        if self.options.projection:
            rows = torch.randperm(len(task.train), generator=self.setting.generator)
            queries = self.queries(task.train)[rows[: self.options.queries]]
            self.pool.protect(queries, energy=self.options.energy, update=self.options.basis_update)
        super().end_task(task)
