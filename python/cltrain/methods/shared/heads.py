"""The rows of a linear head: using them as directions, and setting them for new classes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.methods.shared.means import mean_directions
from cltrain.models.network import Network

OPS = "etf_logits", "etf_logits_backward"


def cosines(network: Network, features: Tensor) -> Tensor:
    """The cosine of each sample's features with each row of the head."""
    return ck.etf_logits(features, F.normalize(network.linear_head().weight))


@torch.no_grad()
def give_rows_a_direction(network: Network, generator: torch.Generator) -> None:
    """A head that has grown has rows of zeros, which have no cosine. They become random."""
    weight = network.linear_head().weight
    drawn = torch.randn(weight.shape, generator=generator).to(weight) / weight.shape[1] ** 0.5
    weight.copy_(torch.where(weight.any(1, keepdim=True), weight, drawn))


def draw(head: nn.Linear, classes: range, generator: torch.Generator) -> None:
    """Gives those classes random rows of about unit length."""
    width = head.in_features
    write(head, classes, torch.randn(len(classes), width, generator=generator) / width**0.5)


def set_to_means(head: nn.Linear, task: Task, features: Tensor) -> None:
    """Gives each new class the unit vector toward its mean. `features` are those of `task.train`.

    A head with only such rows predicts the nearest class mean.
    """
    new = task.new_classes
    write(head, new, mean_directions(features, task.train.labels, new.stop)[new.start :])


@torch.no_grad()
def align(head: nn.Linear, new: range, *, only_shrinks: bool) -> None:
    """Scales the new classes' rows to the mean norm of the earlier classes' rows."""
    if new and new.start:
        old, rows = head.weight[: new.start], head.weight[new.start : new.stop]
        factor = old.norm(dim=1).mean() / rows.norm(dim=1).mean()
        rows *= factor.clamp(max=1) if only_shrinks else factor


@torch.no_grad()
def write(head: nn.Linear, classes: range, rows: Tensor, bias: Tensor | float = 0.0) -> None:
    """Sets those classes' rows, and their bias if the head has one."""
    head.weight[classes.start : classes.stop] = rows.to(head.weight)
    if head.bias is not None:
        head.bias[classes.start : classes.stop] = bias


@dataclass(frozen=True)
class StartOptions:
    """The option of the methods that adapt a pretrained model under a linear head."""

    warm_start: bool = True
    """Start a class's row of the head at its mean. A short run barely moves a random row."""
