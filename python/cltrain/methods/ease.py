"""Expandable subspace ensemble (Zhou et al., 2024)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain import Batch, Outputs, StrategyContext, Task
from cltrain.methods.shared import (
    COSINE_SCALE,
    AdapterStrategy,
    KeepsFrozenCopies,
    plain_class_sums,
)
from cltrain.options import Weight


class EASE(AdapterStrategy, KeepsFrozenCopies):
    """Adapters for each task, with class means under each.

    An old class has no mean under later adapters, so that is made of later classes' means. A
    class's score is the cosine under its own task's adapters, plus a little of those under others.
    """

    @dataclass(frozen=True)
    class Options(AdapterStrategy.Options):
        alpha: Weight = 0.1
        """Weight of the mean cosine under the adapters of other tasks than a class's own."""

    name = "ease"
    capture_blocker = None
    relearns_classes = False
    joins_batches = True
    score_scale = COSINE_SCALE
    defaults = {**AdapterStrategy.defaults, "heads": "per-task"}

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.means = torch.empty(0, 0, self.network.feature_width(), device=self.device)
        """[classes, tasks, width]: each class's prototype under each task's adapters."""
        self.readout = self.means.flatten(1)
        """The same as unit vectors times their weights, in a row for each class."""

    def frozen_copy(self) -> nn.Module:
        return copy.deepcopy(self.model.adapters).requires_grad_(False).eval()

    def pass_frozen(self, inputs: Tensor, copies: Sequence[Any]) -> list[Tensor]:
        return self.model.backbone(inputs, copies)

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().begin_task(task, optimizer)
        for adapter in self.model.adapters:
            assert isinstance(adapter, ck.nn.Adapter)
            adapter.reset_parameters()

    def forward(self, batch: Batch) -> Outputs:
        if self.training or not self.frozen:
            return super().forward(batch)
        features = self.frozen_features(batch)
        unit = F.normalize(features.unflatten(1, (len(self.frozen), -1)), dim=2)
        return Outputs(ck.linear(unit.flatten(1), self.readout), features)

    def end_task(self, task: Task) -> None:
        self.frozen.append(ck.nn.accelerate(self.frozen_copy()))
        # A slice is another object, so its features are not kept for the rest of the run.
        features = self.with_frozen_features(task.train[:]).queries
        assert features is not None
        labels, count = task.train.labels - self.past_classes, len(task.new_classes)
        counts = labels.bincount(minlength=count).clamp(min=1)
        new = plain_class_sums(features, labels, count) / counts[:, None]
        earlier = F.pad(self.means, (0, 0, 0, 1))
        means = torch.cat([earlier, new.unflatten(1, (len(self.frozen), -1))])
        sizes = self.context.task_sizes[: len(self.frozen)]
        self.means = completed(means, sizes)
        self.readout = weighted(self.means, sizes, self.options.alpha)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"means": self.means, "readout": self.readout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.means, self.readout = state["means"], state["readout"]


def completed(means: Tensor, sizes: Sequence[int]) -> Tensor:
    """The means, with those under adapters that came after a class's own task made anew.

    Under task j's adapters, a class gets a mix of the true means of task j's and later classes.
    Their shares are the softmax of their cosines with it, under its own task's adapters.
    """
    starts = [sum(sizes[:task]) for task in range(len(sizes))]
    means, unit = means.clone(), F.normalize(means, dim=2)
    for own, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        rows = slice(start, start + size)
        cosines = unit[rows, own] @ unit[:, own].T
        for task, first in list(enumerate(starts))[own + 1 :]:
            means[rows, task] = cosines[:, first:].softmax(1) @ means[first:, task]
    return means


def weighted(means: Tensor, sizes: Sequence[int], alpha: float) -> Tensor:
    """The matrix that turns each task's normalised features, side by side, into the scores."""
    weights = torch.full((len(sizes), len(sizes)), alpha / max(1, len(sizes) - 1))
    weights = weights.fill_diagonal_(1).repeat_interleave(torch.tensor(sizes), 0)
    return (weights.to(means)[:, :, None] * F.normalize(means, dim=2)).flatten(1)
