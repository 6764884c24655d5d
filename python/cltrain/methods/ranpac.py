"""RanPAC (McDonnell et al., 2023)."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import Batch, LossTerm, Outputs, StrategyContext, Task
from cltrain.methods.shared import COSINE_SCALE, FrozenFeatures, adapt_vit, heads
from cltrain.options import Count, Positive


class RanPAC(FrozenFeatures):
    """Ridge regression on random features.

    They are h = ReLU(f W), with the frozen features f and a random W.
    """

    @dataclass(frozen=True)
    class Options(FrozenFeatures.Options):
        train_first: bool = False
        width: Count = 10_000
        """Random features."""
        ridge: Positive | None = None
        """The ridge's strength. If not given: chosen on a fifth of each task's training samples."""
        adapter: Literal["adaptformer", "ssf"] | None = None
        """Adapt a frozen ViT to the first task, by branches beside the MLPs or by scales."""

    name = "ranpac"
    capture_blocker = None
    ops = heads.OPS
    score_scale = 10.0  # Its scores are fitted to 0 and 1.

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        if options.adapter:
            adapt_vit(self.model, options.adapter)
        shape = self.network.feature_width(), options.width
        self.projection = torch.randn(shape, generator=context.generator).to(self.device)
        self.forget()

    def forget(self) -> None:
        self.ridge = ck.nn.RidgeRegression(self.options.width, self.device)
        self.readout = self.projection.new_empty(self.options.width, 0)

    def trains_first(self) -> bool:
        return bool(self.options.adapter) or super().trains_first()

    def main_term(self) -> LossTerm:
        return LossTerm(self.on_cosines) if self.options.adapter else super().main_term()

    def on_cosines(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The cross-entropy of a cosine head, which trains an adapter on the first task."""
        cosines = heads.cosines(self.network, outputs.features)[:, : self.seen_classes]
        return F.cross_entropy(COSINE_SCALE * cosines, batch.labels)

    def expanded(self, features: Tensor) -> Tensor:
        """The random features h."""
        return ck.linear(features, self.projection.T).relu_()

    def end_task(self, task: Task) -> None:
        rows = self.expanded(self.features(task.train)).double()
        targets = F.one_hot(task.train.labels, self.seen_classes).double()
        if (strength := self.options.ridge) is None:
            order = torch.randperm(len(rows), generator=self.context.generator)
            strength = self.ridge.add_and_choose(rows, targets, order)
        else:
            self.ridge.add(rows, targets)
        self.readout = self.ridge.solution(strength).float()

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        scores = self.scores(outputs)
        return (scores - F.one_hot(labels, scores.shape[1])).square().sum(1).mean()

    def scores(self, outputs: Outputs) -> Tensor:
        return ck.linear(self.expanded(outputs.features), self.readout.T)

    def state_dict(self) -> dict[str, Any]:
        tensors = self.projection, self.ridge.rows, self.ridge.targets, self.readout
        return {"regression": tensors, "moments": self.ridge.moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.projection, rows, targets, self.readout = state["regression"]
        self.ridge.load_state_dict({"rows": rows, "targets": targets, "moments": state["moments"]})
