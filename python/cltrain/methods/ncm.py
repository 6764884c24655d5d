"""The nearest class mean."""

import torch
from torch import Tensor

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.methods.shared.means import MeanClassifier, mean_directions
from cltrain.models.network import Outputs


class NearestClassMean(FrozenFeatures, MeanClassifier):
    """The nearest class mean on frozen features.

    No sample is stored, and since the features stay as they are, no mean goes out of date.
    """

    name = "ncm"
    ops = "etf_classify", "etf_logits", "etf_logits_backward"

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, ck.etf_logits(outputs.features, self.means))

    def end_task(self, task: Task) -> None:
        new = mean_directions(self.features(task.train), task.train.labels, task.classes)
        self.means = torch.cat([self.means, new])
