"""What the methods that train toward an equiangular tight frame (ETF) share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

import clkernels as ck
from cltrain.config.fields import Weight
from cltrain.errors import InputError
from cltrain.models.network import Outputs
from cltrain.strategy.base import Strategy
from cltrain.strategy.terms import Batch, LossTerm, all_samples


@dataclass(frozen=True)
class ETFOptions:
    """The weights of the two ETF terms, and the features that they act on."""

    align: Weight = 18.0
    """Weight of the pull to each class's vertex. 0 leaves it out."""
    distill: Weight = 170.0
    """Weight of the pull to the last task's features. 0 leaves it out."""
    features: Literal["head-input", "before-relu"] = "head-input"
    """head-input, or before-relu for what enters the last ReLU, which can reach any vertex."""


def etf_term(targets: Callable[[], Tensor], options: ETFOptions) -> LossTerm:
    """Pulls each sample's features to its class's target, and holds them near the teacher's."""

    def loss(batch: Batch, outputs: Outputs) -> Tensor:
        teacher = None if batch.teacher is None else batch.teacher.features
        return ck.etf_loss(
            outputs.features,
            targets(),
            batch.labels,
            teacher,
            align=options.align,
            distill=options.distill,
            ignore_index=None,  # No label is ever left out, and looking for one costs launches.
        )

    return LossTerm(loss, all_samples)


def check_width(width: int, classes: int) -> None:
    """Refuses features that are too narrow for an ETF of so many classes."""
    if classes > width:
        raise InputError(
            f"an ETF of {classes} classes needs as many feature dimensions, but the model has "
            f"{width}: choose a --model with wider features"
        )


def make_head(strategy: Strategy, options: ETFOptions, *, fixed: bool) -> ck.nn.ProgressiveETF:
    """An empty head, or if `fixed`, a random ETF of all classes."""
    width = strategy.network.use_features(before_relu=options.features == "before-relu")
    sizes = strategy.context.task_sizes
    check_width(width, sum(sizes))
    if (sum(sizes) if fixed else sizes[0]) < 2:
        raise InputError(
            "the first task has one class, and an ETF needs two: choose --tasks that start with "
            "two or more"
        )
    head = ck.nn.ProgressiveETF(width).to(strategy.network.example.device)
    if fixed:
        head.grow(sum(sizes), generator=strategy.context.generator)
    return head
