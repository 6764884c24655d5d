"""The training that BiC and weight aligning share. They differ in how they remove its bias."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.config.fields import Positive
from cltrain.data.tasks import Task
from cltrain.methods.shared import head_rows
from cltrain.methods.shared.exemplars import HerdingStrategy
from cltrain.models.network import Outputs
from cltrain.strategy.context import StrategyContext
from cltrain.strategy.terms import Batch, LossTerm, all_samples


class DistilsWithExemplars(HerdingStrategy):
    """Trains on the task and a herded memory, with (1 − λ)·cross-entropy + λ·distillation.

    λ is the share of the classes so far that the task does not have.
    """

    @dataclass(frozen=True)
    class Options:
        temperature: Positive = 2.0
        """The temperature of both networks' softmax in the distillation."""
        fresh_rows: bool = False
        """Draw the head's rows for a later task's classes when it begins, as PyCIL does."""

    needs_teacher = True
    has_softmax = False  # Its softmax must span the tasks.

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.network.feature_width()

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        # A grown head has rows of zeros, and weight decay has shrunk those that were waiting.
        if self.options.fresh_rows and self.past_classes:
            head_rows.draw(self.network.linear_head(), task.new_classes, self.context.generator)

    def corrected(self, logits: Tensor) -> Tensor:
        """The logits of the classes so far, with any correction of earlier tasks."""
        return logits[:, : self.seen_classes]

    def main_term(self) -> LossTerm:
        return LossTerm(self.with_distillation, all_samples)

    def with_distillation(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The loss. As in the papers, the distillation has no factor of the temperature squared."""
        logits = self.corrected(outputs.logits)
        loss = F.cross_entropy(logits, batch.labels)
        if batch.teacher is None:
            return loss
        learned, taught = (
            side[:, : self.past_classes] / self.options.temperature
            for side in (logits, self.corrected(batch.teacher.logits))
        )
        distillation = F.cross_entropy(learned, taught.softmax(1))
        return distillation.lerp(loss, self.context.in_task.float().mean())
