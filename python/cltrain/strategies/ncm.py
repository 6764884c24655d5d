import torch

from cltrain.data.tasks import Task
from cltrain.strategies.frozen import FrozenFeatures
from cltrain.strategies.means import MeanClassifier, mean_directions


class NearestClassMean(FrozenFeatures, MeanClassifier):
    """The nearest class mean on frozen features. No sample is stored, and no mean goes stale."""

    def end_task(self, task: Task) -> None:
        new = mean_directions(self.features(task.train), task.train.labels, task.classes)
        self.means = torch.cat([self.means, new])
        super().end_task(task)
