"""ER and DER++, with a reservoir in tensors."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.runs.cases import ALPHA, BETA
from bench.runs.plain import models
from bench.runs.plain.learner import Learner
from bench.runs.protocol import Job, Task

_LOSSES: list[Callable[..., Tensor]] = [
    F.cross_entropy,
    lambda logits, stored: ALPHA * F.mse_loss(logits, stored),
    lambda logits, labels: BETA * F.cross_entropy(logits, labels),
]


class Replay(Learner):
    scores_ahead = True

    def __init__(self, job: Job, compiles: bool) -> None:
        super().__init__(job, compiles)
        case, size = job.case, job.case.buffer_size
        self.model, self.random = models.build(job), np.random.default_rng(job.seed)
        self.optimizer = torch.optim.SGD(self.model.parameters(), case.lr)
        batches_in_pass = 2 if case.method == "er" else 3 if case.model == "mlp" else 1
        self.forward = self.for_steps(self.model, batches_in_pass * case.batch_size)
        self.images, self.labels = (
            column.new_empty(size, *column.shape[1:], device=job.device)
            for column in job.arrays[:2]
        )
        self.logits, self.seen = torch.empty(size, case.classes, device=job.device), 0

    def learn(self, task: Task) -> None:
        self.model.train()
        for images, labels in self.batches(task.train):
            parts, targets = [images], [labels]
            if self.seen and self.case.method == "er":
                old = self._draw()
                parts.append(self.images.index_select(0, old))
                targets = [torch.cat([labels, self.labels[old]])]
            elif self.seen:
                dark, old = self._draw(), self._draw()
                parts += [self.images.index_select(0, rows) for rows in (dark, old)]
                targets += [self.logits[dark], self.labels[old]]
            self._offer(images, labels, self.descend(self.augmented(torch.cat(parts)), *targets))
        self.model.eval()

    def scores(self, task: Task, classes: int) -> Tensor:
        return self.in_batches(self.model.eval(), task.test.images)[:, :classes]

    def descend(self, inputs: Tensor, *targets: Tensor) -> Tensor:
        """With labels alone ER; with labels, stored logits and replayed labels DER++."""
        sizes = [len(part) for part in targets]
        self.optimizer.zero_grad()
        if len(sizes) == 1 or self.case.model == "mlp":
            logits = self.forward(inputs).split(sizes) if sizes[1:] else [self.forward(inputs)]
            first, *others = (
                loss(*pair) for loss, *pair in zip(_LOSSES, logits, targets, strict=False)
            )
            sum(others, first).backward()
        else:  # BatchNorm takes each batch alone. Compiled, it needs each backward pass at once.
            logits = []
            for loss, part, wanted in zip(_LOSSES, inputs.split(sizes), targets, strict=True):
                logits.append(self.forward(part))
                loss(logits[-1], wanted).backward()
        self.optimizer.step()
        return logits[0].detach()

    def _draw(self) -> Tensor:
        held = min(self.seen, self.case.buffer_size)
        rows = self.random.choice(held, min(self.case.batch_size, held), replace=False)
        return torch.from_numpy(rows).to(self.device)

    def _offer(self, images: Tensor, labels: Tensor, logits: Tensor) -> None:
        numbers, size = np.arange(self.seen, self.seen + len(labels)), self.case.buffer_size
        slots = np.where(numbers < size, numbers, self.random.integers(numbers + 1))
        if len(kept := np.flatnonzero(slots < size)):
            to, rows = torch.from_numpy(np.stack([slots[kept], kept])).to(self.device)
            self.images[to], self.labels[to] = images[rows], labels[rows]
            if self.case.method == "derpp":
                self.logits[to] = logits[rows]
        self.seen += len(labels)
