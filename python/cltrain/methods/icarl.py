from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.methods.shared.exemplars import HerdingStrategy
from cltrain.methods.shared.means import MeanClassifier, mean_directions
from cltrain.models.network import Outputs
from cltrain.strategy.base import Setting
from cltrain.strategy.terms import Batch, Source, Term, all_samples


@dataclass(frozen=True)
class BinaryDistillation:
    """Binary cross-entropy: to the teacher's sigmoids on old classes, to the labels on new ones."""

    classes: range
    source: Source = all_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        old, seen = self.classes.start, self.classes.stop
        logits = outputs.logits[:, :seen]
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1)
        if batch.teacher is not None:
            targets[:, :old] = batch.teacher.logits[:, :old].sigmoid()
        return F.binary_cross_entropy_with_logits(logits, targets)


class ICaRL(HerdingStrategy, MeanClassifier):
    """iCaRL (Rebuffi et al., 2017): distillation, herded exemplars, and their nearest mean."""

    def __init__(self, setting: Setting, options: Any) -> None:
        super().__init__(setting, options)
        self.distills = True
        self._check_capacity(sum(setting.task_sizes))

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        self._check_capacity(sum(sizes))
        super().make_room(sizes, tasks, optimizer)

    def _check_capacity(self, classes: int) -> None:
        if self.memory.capacity < classes:
            raise InputError(
                f"icarl classifies by stored samples, and {self.memory.capacity} would leave a "
                f"class with none: raise --buffer-size to at least {classes}"
            )

    def main_term(self) -> Term:
        return BinaryDistillation(self.classes)

    def end_task(self, task: Task) -> None:
        super().end_task(task)
        held = self.memory.samples()
        self.means = mean_directions(self.features(held), held.labels, range(task.classes.stop))
