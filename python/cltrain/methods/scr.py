"""Supervised contrastive replay (Mai et al., 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain import Batch, InputError, LossTerm, Outputs, Pick, StrategyContext, Task, assembled
from cltrain.methods.shared import (
    COSINE_SCALE,
    MeanClassifier,
    constant,
    fit,
    heads,
    mean_directions,
)
from cltrain.options import Positive, Weight

# It is below every cosine, and unlike −∞ it leaves the calibration's likelihood finite.
_NO_MEAN = -2.0


class SCR(MeanClassifier):
    """Supervised contrastive replay.

    The only loss is the contrastive one, over the new and the replayed samples, each with and
    without augmentation. It predicts the nearest class mean of the memory's features.
    """

    @dataclass(frozen=True)
    class Options:
        temperature: Positive = 0.1
        """The temperature of the contrastive loss."""
        review_lr: Weight = 0.0
        """The rate of one pass of plain SGD over the memory after each task. 0 leaves it out."""

    name = "scr"
    capture_blocker = None
    accepts = ()
    stores = True
    has_softmax = False
    score_scale = COSINE_SCALE
    defaults = {"lr": 0.1}
    ops = heads.OPS

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        if not self.memory.capacity:
            raise InputError("scr classifies by stored samples: raise --buffer-size")
        width = self.network.feature_width()
        self.projector = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))

    def main_term(self) -> LossTerm:
        return LossTerm(self.contrast, self.both_views)

    def both_views(self, new: Pick) -> list[Pick]:
        """The source of the new and the replayed samples, and then of the same ones unchanged."""
        return _with_plain_views(self.memory.joined(new))

    def contrast(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The supervised contrastive loss of the projected features."""
        return ck.objective.supervised_contrastive(
            self.projector(outputs.features), batch.labels, temperature=self.options.temperature
        )

    def end_task(self, task: Task) -> None:
        if self.options.review_lr:
            self.review()
        held = self.memory.samples()
        self.means = mean_directions(self.features(held), held.labels, self.seen_classes)

    def review(self) -> None:
        """One pass over the memory, in full batches."""
        held, whole = self.memory.samples(), self.context.whole
        order = torch.randperm(len(held), generator=self.context.generator).to(self.device)
        batches = iter(order.split(self.memory.replay_size))

        def loss() -> Tensor:
            rows = next(batches)
            labels = held.labels[rows]
            picks = _with_plain_views([Pick(held.inputs, rows, labels, labels)])
            batch = assembled({0: picks}, self.transform, self.ranks, shares=False)[0][0]
            return self.contrast(batch, self.forward(batch))

        params = [param for param in whole.parameters() if param.requires_grad]
        with whole.keeping_modes():
            whole.train()
            optimizer = torch.optim.SGD(params, self.options.review_lr)
            fit(optimizer, loss, len(held) // self.memory.replay_size, constant)

    def scores(self, outputs: Outputs) -> Tensor:
        cosines = ck.etf_logits(outputs.features, self.means)
        return torch.where(self.means.any(1), cosines, _NO_MEAN)

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, self.scores(outputs))


def _with_plain_views(picks: list[Pick]) -> list[Pick]:
    return [*picks, *(pick._replace(plain=True) for pick in picks)]
