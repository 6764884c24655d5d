"""The nearest class mean."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import Notice, Outputs, StrategyContext, Task
from cltrain.methods.shared import FrozenFeatures, MeanClassifier, class_sums


class NearestClassMean(FrozenFeatures, MeanClassifier):
    """The nearest class mean on frozen features.

    No sample is stored, and since the features stay as they are, no mean goes out of date.
    """

    name = "ncm"
    capture_blocker = None
    ops = "etf_classify", "etf_logits", "etf_logits_backward"

    def __init__(self, context: StrategyContext, options: FrozenFeatures.Options) -> None:
        super().__init__(context, options)
        self.lengths = self.means.new_empty(0, 1)
        """The length of each class's sum of features, by which a class that comes back is updated.

        It is NaN for the classes of a checkpoint that holds none.
        """

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, ck.etf_logits(outputs.features, self.means))

    def forget(self) -> None:
        self.means, self.lengths = self.means[:0], self.lengths[:0]

    def end_task(self, task: Task) -> None:
        new = class_sums(self.features(task.train), task.train.labels, self.seen_classes)
        padding, in_task = (0, 0, 0, len(task.new_classes)), self.context.in_task[:, None]
        means, lengths = F.pad(self.means, padding), F.pad(self.lengths, padding)
        if (in_task & lengths.isnan()).any():
            message = (
                "the checkpoint does not say how many samples its class means stand for, so the "
                "old and the new samples of a class that has come back weigh alike"
            )
            warnings.warn(message, Notice, stacklevel=2)
        sums = new + means * torch.where(lengths.isnan(), new.norm(dim=1, keepdim=True), lengths)
        self.means = torch.where(in_task, F.normalize(sums), means)
        self.lengths = torch.where(in_task, sums.norm(dim=1, keepdim=True), lengths)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lengths": self.lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.lengths = state["lengths"]
