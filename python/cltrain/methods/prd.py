"""Prototype-sample relation distillation (Asadi et al., 2023)."""

import itertools
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain import Batch, LossTerm, Network, Outputs, Task, two_views
from cltrain.methods.shared import Contrastive, heads
from cltrain.options import Positive, Weight


class PRD(Contrastive):
    """Contrastive features with learned prototypes, and no memory.

    The prototypes are the rows of the model's head. The old ones keep their relations to the new
    samples, and so move with the features.
    """

    @dataclass(frozen=True)
    class Options:
        temperature: Positive = 0.1
        """The temperature of the contrastive loss."""
        pull: Weight = 2.0
        """Weight of the pull of each prototype toward its class's features."""
        distill: Weight = 4.0
        """Weight of the distillation of the old prototypes' scores."""
        softmax_over: Literal["classes", "samples"] = "classes"
        """classes is each old task's, as in the authors' code. samples is as in the paper."""
        end_at_means: bool = True
        """After a task, set its prototypes to their classes' means, which the pull nears slowly."""

    name = "prd"
    capture_blocker = None
    needs_teacher = True
    widths = 512, 512, 128
    defaults = {"lr": 0.01, "batch_size": 128}
    ops = "etf_classify", *heads.OPS

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        heads.give_rows_a_direction(self.network, self.context.generator)

    def main_term(self) -> LossTerm:
        return LossTerm(self.on_new_classes, two_views)

    def on_new_classes(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The contrastive loss, and the pull, which gives the backbone no gradient."""
        cosines = heads.cosines(self.network, outputs.features.detach())
        pull = 1 - cosines.gather(1, batch.labels[:, None]).mean()
        return (
            self.contrastive(self.projector(outputs.features), batch.labels)
            + self.options.pull * pull
        )

    def terms(self) -> list[LossTerm]:
        return [LossTerm(self.relations, two_views)] if self.tasks_done else []

    def relations(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The KL divergence from the teacher's scores, by its own prototypes, to the model's."""
        assert batch.teacher is not None
        assert self.context.teacher is not None
        taught = self.log_relations(self.context.teacher, batch.teacher.features)
        learned = self.log_relations(self.network, outputs.features)
        return self.options.distill * F.kl_div(
            learned, taught, reduction="batchmean", log_target=True
        )

    def log_relations(self, network: Network, features: Tensor) -> Tensor:
        """The log-softmax of the old prototypes' scores. A row holds one or more distributions."""
        scores = features @ F.normalize(network.linear_head().weight[: self.past_classes]).T
        if self.options.softmax_over == "samples":
            return scores.T.log_softmax(1)
        ends = [
            end for end in itertools.accumulate(self.context.task_sizes) if end < self.past_classes
        ]
        return torch.cat([part.log_softmax(1) for part in scores.tensor_split(ends, 1)], 1)

    def end_task(self, task: Task) -> None:
        if self.options.end_at_means:
            heads.set_to_means(self.network.linear_head(), task, self.features(task.train))

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, heads.cosines(self.network, outputs.features))

    def vertices(self) -> Tensor:
        return F.normalize(self.network.linear_head().weight.detach())
