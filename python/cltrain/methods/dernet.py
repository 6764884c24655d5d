"""Dynamically expandable representation (Yan et al., 2021), without its pruning."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain import Batch, LossTerm, Outputs, Task, all_samples
from cltrain.methods.shared import JoinsBackbones, balanced_rows, fit, heads
from cltrain.options import Count, Positive, Weight

_REFIT_BATCH = 128


class DERNet(JoinsBackbones):
    """DER-net: one more backbone for each task.

    The older ones are frozen, and one head reads the features of all. An auxiliary head has the
    newest backbone tell the new classes from each other, and from all old ones as one class.
    """

    @dataclass(frozen=True)
    class Options:
        auxiliary_weight: Weight = 1.0
        """Weight of the auxiliary head's cross-entropy."""
        balancing: Literal["refit", "align", "none"] = "refit"
        """After a task, refit the head on balanced classes, or align its rows as PyCIL does."""
        refit_steps: Count = 200
        """Steps of the refitting."""
        refit_lr: Positive = 0.05
        """Their first learning rate."""
        temperature: Positive = 5.0
        """The temperature of the softmax in the refitting."""

    name = "dernet"
    capture_blocker = None

    def terms(self) -> list[LossTerm]:
        return [LossTerm(self.new_against_old, all_samples)] if self.frozen else []

    def new_against_old(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The auxiliary loss, in which the last old class's output stands for all old classes."""
        old = self.context.new_classes.start - 1
        logits, labels = self.auxiliary_logits(outputs)[:, old:], (batch.labels - old).clamp(min=0)
        return self.options.auxiliary_weight * F.cross_entropy(logits, labels)

    def end_task(self, task: Task) -> None:
        if self.frozen and self.options.balancing == "align":
            heads.align(self.head, task.new_classes, only_shrinks=False)
        super().end_task(task)
        if self.frozen and self.options.balancing == "refit" and len(self.memory):
            self.refit()

    def refit(self) -> None:
        """Trains the head alone on the memory, which has equally many samples of each class."""
        held, options = self.memory.samples(), self.options
        features, labels = self.features(held), held.labels
        drawn = balanced_rows(
            labels.cpu(), options.refit_steps * _REFIT_BATCH, self.context.generator
        )
        batches = iter(drawn.to(self.device).split(_REFIT_BATCH))

        def loss() -> Tensor:
            rows = next(batches)
            return F.cross_entropy(self.head(features[rows]) / options.temperature, labels[rows])

        optimizer = torch.optim.SGD(self.head.parameters(), options.refit_lr, momentum=0.9)
        fit(optimizer, loss, options.refit_steps)

    def reported_figures(self) -> dict[str, int]:
        return {"backbones": len(self.frozen) + 1}
