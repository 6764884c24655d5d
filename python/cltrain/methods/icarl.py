"""iCaRL (Rebuffi et al., 2017)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain import Batch, InputError, LossTerm, Outputs, StrategyContext, Task, all_samples
from cltrain.methods.shared import HerdingStrategy, MeanClassifier, mean_directions


class ICaRL(HerdingStrategy, MeanClassifier):
    """iCaRL: distillation and exemplar means.

    It keeps exemplars by herding, and classifies by the nearest mean of their features.
    """

    name = "icarl"
    capture_blocker = None
    needs_teacher = True
    has_softmax = False
    ops = ("etf_classify",)

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self._check_capacity()

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        self._check_capacity()

    def _check_capacity(self) -> None:
        if self.memory.capacity < (classes := sum(self.context.task_sizes)):
            raise InputError(
                f"icarl classifies by stored samples, and {self.memory.capacity} would leave a "
                f"class with none: raise --buffer-size to at least {classes}"
            )

    def main_term(self) -> LossTerm:
        return LossTerm(self.binary_distillation, all_samples)

    def binary_distillation(self, batch: Batch, outputs: Outputs) -> Tensor:
        """Binary cross-entropy, to the teacher's sigmoids on old classes and the labels on new."""
        old, logits = self.past_classes, outputs.logits[:, : self.seen_classes]
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1)
        if batch.teacher is not None:
            # An old class that has come back in this task is learned from its labels.
            taught, is_back = batch.teacher.logits[:, :old].sigmoid(), self.context.in_task[:old]
            targets[:, :old] = torch.where(is_back, targets[:, :old], taught)
        return F.binary_cross_entropy_with_logits(logits, targets)

    def end_task(self, task: Task) -> None:
        super().end_task(task)
        held = self.memory.samples()
        self.means = mean_directions(self.features(held), held.labels, self.seen_classes)
