"""Neural collapse terminus (Yang et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import (
    Batch,
    InputError,
    LossTerm,
    Outputs,
    Samples,
    StrategyContext,
    Task,
    all_samples,
)
from cltrain.methods.shared import (
    ETFOptions,
    ExemplarStrategy,
    HerdingStrategy,
    check_width,
    etf_term,
    make_head,
    mean_directions,
    with_projector,
)
from cltrain.options import Size, Weight


class NCT(HerdingStrategy):
    """Neural collapse terminus: one fixed ETF.

    The features are trained toward a random ETF of all classes, with no cross-entropy.
    """

    @dataclass(frozen=True)
    class Options(ETFOptions):
        distill: Weight = 50.0
        projector: Size = 0
        """The width of a projector whose outputs are aligned, or 0. The original has 512."""
        distill_old_only: bool = False
        """Average the distillation over the samples of old classes alone, as the original does."""
        distill_grows: bool = False
        """Multiply its weight by √(old classes / the first task's), as the original does."""
        backbone_rate: Weight | None = None
        """After the first task, the backbone's learning rate as a multiple of the projector's."""
        random_memory: bool = False
        """Store random samples, as ProNC's version does, in place of herded ones."""

    name = "nct"
    capture_blocker = None
    accepts = ()
    starts_from_texts = False  # It trains no linear head.
    # A slow backbone's features never reach random vertices, but a projector's outputs do.
    pretrained_defaults = {"projector": 512, "align": 60.0}
    has_softmax = False
    ops = "etf_loss", "etf_classify"

    def __init__(self, context: StrategyContext, options: Options) -> None:
        self.slow: list[Tensor] = []
        if options.projector:
            self.slow = context.network.backbone_parameters()
            context.network = with_projector(context.network, options.projector)
        elif options.backbone_rate is not None:
            raise InputError("--method.backbone-rate needs a --method.projector")
        super().__init__(context, options)
        self.needs_teacher |= options.distill > 0
        self.head = make_head(self, options, fixed=True)
        self.start, self.targets = self.terminus, self.terminus.clone()

    @property
    def terminus(self) -> Tensor:
        """The ETF's vertices, at which every class ends."""
        return self.head.vertices

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        classes = sum(self.context.task_sizes)
        check_width(self.head.in_features, classes)
        if added := classes - self.head.num_classes:
            self.head.grow(added, generator=self.context.generator)
        self.start, self.targets = self.terminus, self.terminus.clone()

    def main_term(self) -> LossTerm:
        if self.options.distill_old_only or self.options.distill_grows:
            return LossTerm(self.original_loss, all_samples)
        return etf_term(lambda: self.targets, self.options)

    def original_loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The two terms, with the original's options of the distillation."""
        options, arguments = self.options, (outputs.features, self.targets, batch.labels)
        loss = ck.etf_loss(*arguments, align=options.align, ignore_index=None)
        if batch.teacher is None:
            return loss
        each = ck.etf_loss(
            *arguments, batch.teacher.features, align=0, reduction="none", ignore_index=None
        )
        counted = batch.labels < (
            self.past_classes if options.distill_old_only else self.seen_classes
        )
        growth = self.past_classes / self.context.task_sizes[0] if options.distill_grows else 1
        return loss + options.distill * growth**0.5 * (each * counted).sum() / counted.sum().clamp(
            min=1
        )

    def rate_factors(self) -> list[tuple[Sequence[Tensor], float]]:
        rate = self.options.backbone_rate
        return [] if rate is None else [(self.slow, rate if self.tasks_done else 1.0)]

    def preference(self, samples: Samples, counts: Tensor, most: int) -> Tensor:
        kind = ExemplarStrategy if self.options.random_memory else HerdingStrategy
        return kind.preference(self, samples, counts, most)

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.start = self.terminus.clone()
        if task.index > 0:  # before the first task the means say nothing of the classes
            means = mean_directions(self.features(task.train), task.train.labels, self.seen_classes)
            self.start[self.past_classes : self.seen_classes] = means[self.past_classes :]

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        """A new class's target moves from its mean, and is at its vertex in the last epoch."""
        # In place, where a captured step reads them.
        self.targets.copy_(F.normalize(self.start.lerp(self.terminus, (epoch + 1) / epochs)))

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return ck.etf_loss(outputs.features, self.terminus, labels)

    def vertices(self) -> Tensor:
        return self.terminus

    def etf(self) -> Tensor:
        return self.terminus

    def state_dict(self) -> dict[str, Any]:
        return {"etf": (self.head.state_dict(), self.start, self.targets)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        head, self.start, self.targets = state["etf"]
        self.head.load_state_dict(head)
