"""Contrastive continual learning (Cha et al., 2021)."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import Batch, LossTerm, Outputs, StrategyContext, Task, two_views
from cltrain.methods.shared import Contrastive, ExemplarStrategy, balanced_rows, fit
from cltrain.options import Count, Positive, Weight

_HEAD_BATCH = 512


class Co2L(Contrastive, ExemplarStrategy):
    """Contrastive features, with a distillation of their relations.

    Stored samples are only negatives. After each task, the head is fitted to the features of that
    task and of the memory.
    """

    @dataclass(frozen=True)
    class Options:
        temperature: Positive = 0.5
        """The temperature of the contrastive loss."""
        distill: Weight = 1.0
        """Weight of the distillation of the samples' similarities."""
        head_epochs: Count = 100
        """Epochs of the head's fit."""
        head_lr: Positive = 1.0
        """Its learning rate, for features of length 1. It falls fivefold at 60%, 75% and 90%."""

    name = "co2l"
    capture_blocker = None
    needs_teacher = True

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.old_projector = copy.deepcopy(self.projector).requires_grad_(False)

    def main_term(self) -> LossTerm:
        return LossTerm(self.asymmetric_contrast, two_views)

    def asymmetric_contrast(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The contrastive loss with the task's own views as anchors, and the distillation."""
        embeddings = self.projector(outputs.features)
        loss = self.contrastive(embeddings, batch.labels, self.context.in_task[batch.labels])
        if batch.teacher is None:
            return loss
        taught = self.old_projector(batch.teacher.features)
        return loss + self.options.distill * ck.objective.relation_distillation(embeddings, taught)

    def end_task(self, task: Task) -> None:
        self.old_projector.load_state_dict(self.projector.state_dict())
        samples, head = self.training_samples(task), self.network.linear_head()
        features, labels = self.features(samples), samples.labels.cpu()
        # The fit sees features of unit length on average, so one rate suits every model.
        length = features.square().sum(1).mean().sqrt().clamp(min=1e-12)
        fitted = copy.deepcopy(head).requires_grad_(True)
        for param in fitted.parameters():
            param.detach().zero_()

        def loss() -> Tensor:
            rows = balanced_rows(labels, _HEAD_BATCH, self.context.generator).to(self.device)
            logits = fitted(features[rows] / length)[:, : self.seen_classes]
            return F.cross_entropy(logits, samples.labels[rows])

        optimizer = torch.optim.SGD(fitted.parameters(), self.options.head_lr, momentum=0.9)
        steps = self.options.head_epochs * math.ceil(len(labels) / _HEAD_BATCH)
        fit(optimizer, loss, steps, lambda n, of: 0.2 ** sum(n >= s * of for s in (0.6, 0.75, 0.9)))
        head.load_state_dict(fitted.state_dict() | {"weight": fitted.weight.detach() / length})
        super().end_task(task)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"old_projector": self.old_projector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.old_projector.load_state_dict(state["old_projector"])
