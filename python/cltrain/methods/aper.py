"""Adapt and merge (Zhou et al., 2024), with AdaptFormer's adapters."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import Batch, Outputs, StrategyContext, Task
from cltrain.methods.shared import AdapterStrategy, FrozenFeatures, plain_class_sums


class APER(AdapterStrategy, FrozenFeatures):
    """Class means of a ViT and of its copy adapted to the first task.

    The features of both are joined, and the nearest mean by cosine is the prediction.
    """

    @dataclass(frozen=True)
    class Options(AdapterStrategy.Options, FrozenFeatures.Options):
        train_first: bool = True
        """Train the adapters on the first task. Without that, they change no feature."""

    name = "aper"
    capture_blocker = None
    joins_batches = True

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.forget()

    def forget(self) -> None:
        self.sums = torch.empty(0, 2 * self.network.feature_width(), device=self.device)

    def forward(self, batch: Batch) -> Outputs:
        if self.training:
            return super().forward(batch)
        plain, adapted = self.model.backbone(batch.inputs, [None, self.model.adapters])
        return Outputs(self.model.head(adapted), torch.cat([plain, adapted], 1))

    def end_task(self, task: Task) -> None:
        new = plain_class_sums(self.features(task.train), task.train.labels, self.seen_classes)
        self.sums = new + F.pad(self.sums, (0, 0, 0, len(new) - len(self.sums)))

    def vertices(self) -> Tensor:
        return F.normalize(self.sums)

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, ck.etf_logits(outputs.features, self.vertices()))

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums = state["sums"]
