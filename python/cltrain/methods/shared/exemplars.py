"""Methods that keep as many samples of each class, and merge them into the next task's data."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.strategy.base import Strategy


class ExemplarStrategy(Strategy):
    """Keeps a random choice of each class's samples."""

    fills_memory = True
    relearns_classes = False

    def choose(self, samples: Samples, count: int) -> Tensor:
        """The rows of one class's samples to keep. As room shrinks, the last are dropped."""
        return torch.randperm(len(samples), generator=self.context.generator)[:count]

    def training_samples(self, task: Task) -> Samples:
        return task.train + self.memory.samples() if len(self.memory) else task.train

    def end_task(self, task: Task) -> None:
        # With fewer places than classes, the earliest classes get one each.
        share, spare = divmod(self.memory.capacity, task.classes.stop)
        candidates = self.training_samples(task)
        kept = []
        for label in range(task.classes.stop):
            samples, count = candidates[candidates.labels == label], share + (label < spare)
            fresh = label in task.classes and count > 0
            kept.append(samples[self.choose(samples, count) if fresh else slice(count)])
        self.memory.replace(Samples.joined(kept))


class HerdingStrategy(ExemplarStrategy):
    """Keeps the samples whose mean features are nearest to those of their class."""

    def choose(self, samples: Samples, count: int) -> Tensor:
        return herd(F.normalize(self.features(samples)), count)


def herd(features: Tensor, count: int) -> Tensor:
    """Picks rows one by one, each time bringing the mean of the picks nearest to that of all."""
    centred = features - features.mean(0)
    costs, total = centred.square().sum(1), torch.zeros_like(centred[0])
    picks = torch.empty(min(count, len(features)), dtype=torch.int64, device=features.device)
    for place in range(len(picks)):
        pick = (costs + 2 * centred @ total).argmin(0, keepdim=True)
        picks[place : place + 1] = pick
        total += centred[pick][0]
        costs.index_fill_(0, pick, torch.inf)
    return picks
