"""What the methods that train toward an ETF share."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

import clkernels as ck
from cltrain.config.options import ETFOptions
from cltrain.errors import InputError
from cltrain.models.network import Outputs
from cltrain.strategy.base import Strategy
from cltrain.strategy.terms import Batch, Source, all_samples


@dataclass(frozen=True)
class ETFTerm:
    """Pulls each sample's features to its class's target, and holds them near the teacher's."""

    targets: Callable[[], Tensor]
    options: ETFOptions
    source: Source = all_samples

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        return ck.etf_loss(
            outputs.features,
            self.targets(),
            batch.labels,
            None if batch.teacher is None else batch.teacher.features,
            align=self.options.align,
            distill=self.options.distill,
        )


def check_width(width: int, classes: int) -> None:
    if classes > width:
        raise InputError(
            f"an ETF of {classes} classes needs as many feature dimensions, but the model has "
            f"{width}: choose a --model with wider features"
        )


def make_head(strategy: Strategy, options: ETFOptions, *, fixed: bool) -> ck.nn.ProgressiveETF:
    """An empty head, or if `fixed`, a random ETF of all classes. Also asks for a teacher."""
    width = strategy.network.use_features(before_relu=options.features == "before-relu")
    sizes = strategy.setting.task_sizes
    check_width(width, sum(sizes))
    if (sum(sizes) if fixed else sizes[0]) < 2:
        raise InputError(
            "the first task has one class, and an ETF needs two: choose --tasks that start with "
            "two or more"
        )
    strategy.distills |= options.distill > 0
    head = ck.nn.ProgressiveETF(width).to(strategy.network.example.device)
    if fixed:
        head.grow(sum(sizes), generator=strategy.setting.generator)
    return head
