"""What the plain loops of all methods share: batches, augmentation, compiling and scoring."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.runs.cases import PADDING, SCORING_BATCH
from bench.runs.protocol import Job, Samples, Task


class Learner(ABC):
    """A model with its method."""

    scores_ahead = False
    """Whether a task is also scored untrained and just before its turn, for forward transfer."""

    def __init__(self, job: Job, compiles: bool) -> None:
        self.case, self.device, self.compiles, self.steps = job.case, job.device, compiles, 0

    @abstractmethod
    def learn(self, task: Task) -> None:
        """Trains on a task, and leaves the model in eval mode."""

    @abstractmethod
    def scores(self, task: Task, classes: int) -> Tensor:
        """For each test sample of the task, a score of each of the first `classes` classes."""

    @torch.no_grad()
    def accuracy(self, task: Task, classes: int) -> float:
        hits = self.scores(task, classes).argmax(1) == task.test.labels
        return 100 * float(hits.float().mean())

    def batches(self, samples: Samples) -> Iterator[Samples]:
        """Those of all epochs. Each counts as a step."""
        for _ in range(self.case.epochs):
            order = torch.randperm(len(samples.labels), device=self.device)
            for rows in order.split(self.case.batch_size):
                self.steps += 1
                yield Samples(*(column.index_select(0, rows) for column in samples))

    def inputs(self, images: Tensor) -> Tensor:
        if self.case.model == "mlp":
            return images / 255
        return (images / 255).contiguous(memory_format=torch.channels_last)

    def augmented(self, images: Tensor) -> Tensor:
        """The inputs of a step. The whole batch is cropped and flipped at once, as bytes."""
        if not self.case.augment:
            return self.inputs(images)
        count, _, height, width = images.shape
        top, left = torch.randint(2 * PADDING + 1, (2, count), device=self.device)
        windows = F.pad(images, [PADDING] * 4).unfold(2, height, 1).unfold(3, width, 1)
        crops = windows[torch.arange(count, device=self.device), :, top, left]
        mirrored = torch.rand(count, 1, 1, 1, device=self.device) < 0.5
        return self.inputs(torch.where(mirrored, crops.flip(3), crops))

    @torch.no_grad()
    def in_batches(self, forward: Callable[..., Tensor], images: Tensor, *more: Tensor) -> Tensor:
        """What `forward` makes of stored images, and of further columns with a row for each."""
        parts = zip(*(column.split(SCORING_BATCH) for column in (images, *more)), strict=True)
        return torch.cat([forward(self.inputs(first), *rest) for first, *rest in parts])

    def for_steps(self, model: nn.Module, rows: int) -> Callable[..., Tensor]:
        """The model, compiled if that is wanted for batches of so many rows. Others run eagerly."""
        if not self.compiles:
            return model
        compiled = torch.compile(model, dynamic=False)
        return lambda inputs, *rest: (compiled if len(inputs) == rows else model)(inputs, *rest)
