"""What the methods that train toward an equiangular tight frame (ETF) share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.errors import InputError
from cltrain.models.network import Network, Outputs
from cltrain.options.fields import Weight
from cltrain.strategy.base import Strategy
from cltrain.strategy.terms import Batch, LossTerm, all_samples

ETFFeatures = Literal["head-input", "before-relu", "auto"]


@dataclass(frozen=True)
class ETFOptions:
    """The weights of the two ETF terms, and the features that they act on."""

    align: Weight = 18.0
    """Weight of the pull to each class's vertex. 0 leaves it out."""
    distill: Weight = 170.0
    """Weight of the pull to the last task's features. 0 leaves it out."""
    features: ETFFeatures = "head-input"
    """head-input; before-relu for what enters the last ReLU, which can reach any vertex; or auto
    for before-relu wherever a ReLU feeds the head."""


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


def _relu_feeds_head(network: Network) -> bool:
    """Whether each feature is a channel of a ReLU. The answer does not depend on the weights."""
    network.feature_width()
    twin, marker = network.frozen_copy(), 0.75
    for module in twin.model.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(lambda _, _inputs, output: torch.full_like(output, marker))
    if ((twin.example_features() - marker).abs() > 1e-6).any():
        return False
    try:
        twin.read_features_before_relu()
    except InputError:  # A feature map is flattened, and not pooled.
        return False
    return True


def make_head(strategy: Strategy, options: ETFOptions, *, fixed: bool) -> ck.nn.ProgressiveETF:
    """An empty head, or if `fixed`, a random ETF of all classes."""
    network, features = strategy.network, options.features
    early = _relu_feeds_head(network) if features == "auto" else features == "before-relu"
    if early:
        network.read_features_before_relu()
    width, sizes = network.feature_width(), strategy.context.task_sizes
    check_width(width, sum(sizes))
    if (sum(sizes) if fixed else sizes[0]) < 2:
        raise InputError(
            "the first task has one class, and an ETF needs two: choose --tasks that start with "
            "two or more"
        )
    head = ck.nn.ProgressiveETF(width).to(strategy.device)
    if fixed:
        head.grow(sum(sizes), generator=strategy.context.generator)
    return head


class _Projector(nn.Module):
    """BatchNorm(W₃·φ(W₂·φ(W₁f)) + W₀f), where φ is LayerNorm and then a leaky ReLU."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        hidden = 2 * before
        first, second = (
            (nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.LeakyReLU(0.1))
            for width in (before, hidden)
        )
        self.main = nn.Sequential(*first, *second, nn.Linear(hidden, after, bias=False))
        self.shortcut, self.norm = nn.Linear(before, after, bias=False), nn.BatchNorm1d(after)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.main(features) + self.shortcut(features))


def with_projector(network: Network, width: int) -> Network:
    """The network whose features are the projector's outputs. The model is changed in place."""
    model, head = network.model, network.linear_head()
    added = nn.Sequential(_Projector(head.in_features, width), nn.Linear(width, head.out_features))
    added.to(head.weight.device)
    if model is head:
        model = added
    else:
        model.set_submodule(next(name for name, m in model.named_modules() if m is head), added)
    projected = Network(model, network.example, network.dtype)
    projected.keeps_eval_mode = network.keeps_eval_mode
    return projected
