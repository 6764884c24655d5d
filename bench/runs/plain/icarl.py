"""iCaRL: distillation from the last task's model, herding, and the nearest mean of exemplars."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.runs.plain import models
from bench.runs.plain.learner import Learner
from bench.runs.protocol import Job, Samples, Task


class ICaRL(Learner):
    def __init__(self, job: Job, compiles: bool) -> None:
        super().__init__(job, compiles)
        self.model = models.build(job)
        self.optimizer = torch.optim.SGD(self.model.parameters(), job.case.lr)
        self.exemplars: list[Samples] = []
        """Those of each class, in the order of choice."""

    def learn(self, task: Task) -> None:
        old, seen, size = task.classes.start, task.classes.stop, self.case.batch_size
        teacher = self.for_steps(copy.deepcopy(self.model).eval(), size) if old else None
        student = self.for_steps(self.model.train(), size)
        for images, labels in self.batches(_joined([task.train, *self.exemplars])):
            inputs, targets = self.augmented(images), F.one_hot(labels, seen).float()
            if teacher is not None:
                with torch.no_grad():
                    targets[:, :old] = teacher(inputs)[:, :old].sigmoid()
            self.optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(student(inputs)[:, :seen], targets).backward()
            self.optimizer.step()
        self.model.eval()
        self._choose_exemplars(task)
        features = self._features(_joined(self.exemplars).images)
        by_class = features.split([len(labels) for _, labels in self.exemplars])
        self.means = F.normalize(torch.stack([part.mean(0) for part in by_class]))

    def scores(self, task: Task, classes: int) -> Tensor:
        return self._features(task.test.images) @ self.means.T

    def _features(self, images: Tensor) -> Tensor:
        return F.normalize(self.in_batches(self.model[:-1], images))

    def _choose_exemplars(self, task: Task) -> None:
        share, (images, labels) = self.case.buffer_size // task.classes.stop, task.train
        self.exemplars = [Samples(x[:share], y[:share]) for x, y in self.exemplars]
        features = self._features(images)
        for label in task.classes:
            rows = (labels == label).nonzero()[:, 0]
            rows = rows[_herd(features[rows], share)]
            self.exemplars.append(Samples(images[rows], labels[rows]))


def _joined(parts: list[Samples]) -> Samples:
    return Samples(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _herd(features: Tensor, count: int) -> Tensor:
    """The rows that, one by one, keep the mean of the chosen ones nearest to that of all."""
    centred = features - features.mean(0)
    products = centred @ centred.T
    costs, chosen = products.diagonal().clone(), []
    for _ in range(min(count, len(features))):
        chosen.append(costs.argmin(0, keepdim=True))
        costs.add_(products[chosen[-1]][0], alpha=2).index_fill_(0, chosen[-1], torch.inf)
    return torch.cat(chosen)
