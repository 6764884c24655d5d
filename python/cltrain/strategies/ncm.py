import torch

from cltrain.data.dataset import Samples
from cltrain.data.tasks import Task
from cltrain.options import NCMOptions
from cltrain.strategies.means import MeanClassifier, mean_directions


class NearestClassMean(MeanClassifier):
    """The nearest class mean on frozen features. No sample is stored, and no mean goes stale."""

    options: NCMOptions

    def training_samples(self, task: Task) -> Samples:
        return task.train if task.index == 0 and self.options.train_first else task.train[:0]

    def end_task(self, task: Task) -> None:
        new = mean_directions(self.features(task.train), task.train.labels, task.classes)
        self.means = torch.cat([self.means, new])
        super().end_task(task)
