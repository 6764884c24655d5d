"""CODA-Prompt and KOPPA. As in our runs, a stored sample's query is computed only once."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.runs import cases
from bench.runs.cases import COMPONENTS, LAYERS, LENGTH
from bench.runs.plain.learner import Learner
from bench.runs.plain.models import PromptedViT
from bench.runs.protocol import Job, Task


class CODAPrompt(Learner):
    def __init__(self, job: Job, compiles: bool) -> None:
        super().__init__(job, compiles)
        self.vit = PromptedViT(job.case).to(job.device)
        self.width: int = self.vit.vit.embed_dim
        self.head = nn.Linear(self.width, job.case.classes, device=job.device)
        self.keys, self.attention, self.prompts = (
            self._orthonormal(size) for size in (self.width, self.width, LENGTH * self.width)
        )
        self.test_queries: dict[int, Tensor] = {}

    def _orthonormal(self, size: int) -> list[Tensor]:
        """For each task, its components [layers, components, size]."""
        drawn = torch.linalg.qr(torch.randn(LAYERS, size, self.case.tasks * COMPONENTS)).Q.mT
        return [part.contiguous().to(self.device) for part in drawn.split(COMPONENTS, 1)]

    def inputs(self, images: Tensor) -> Tensor:
        scaled = images.expand(-1, 3, -1, -1) / 127.5 - 1
        return F.interpolate(scaled, self.case.image_size, mode="bicubic", antialias=True)

    def learn(self, task: Task) -> None:
        self.task = task
        trained = [tensor.requires_grad_() for tensor in self.trained()]
        optimizer = torch.optim.Adam([*trained, *self.head.parameters()], self.case.lr)
        forward = self.for_steps(self.vit, self.case.batch_size)
        for images, labels in self.batches(task.train):
            inputs = self.augmented(images)
            with torch.no_grad():
                queries = forward(inputs)
            optimizer.zero_grad()
            self.loss(forward(inputs, self.prefixes(queries)), labels).backward()
            optimizer.step()
        for tensor in trained:
            tensor.requires_grad_(False)

    def trained(self) -> list[Tensor]:
        return [part[self.task.number] for part in (self.keys, self.attention, self.prompts)]

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        own = self.task.classes
        return F.cross_entropy(self.head(features)[:, own.start : own.stop], labels - own.start)

    def cosines(self, queries: Tensor) -> Tensor:
        """[B, layers, components so far]."""
        attended = F.normalize(queries[:, None, None] * self.so_far(self.attention), dim=3)
        return (attended * F.normalize(self.so_far(self.keys), dim=2)).sum(3)

    def so_far(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts[: self.task.number + 1], 1)

    def prefixes(self, queries: Tensor) -> Tensor:
        mixed = torch.einsum("blm,lmp->blp", self.cosines(queries), self.so_far(self.prompts))
        return mixed.unflatten(2, (LENGTH, self.width))

    def features(self, images: Tensor, queries: Tensor) -> Tensor:
        return self.in_batches(lambda x, own: self.vit(x, self.prefixes(own)), images, queries)

    def scores(self, task: Task, classes: int) -> Tensor:
        if task.number not in self.test_queries:
            self.test_queries[task.number] = self.in_batches(self.vit, task.test.images)
        return self.logits(self.features(task.test.images, self.test_queries[task.number]))

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)[:, : self.task.classes.stop]


class KOPPA(CODAPrompt):
    def __init__(self, job: Job, compiles: bool) -> None:
        super().__init__(job, compiles)
        self.router = torch.zeros(job.case.classes, 2, self.width, device=job.device)
        self.basis = torch.empty(0, self.width, device=job.device)
        self.prototypes = torch.empty(0, self.width, device=job.device)
        self.prototype_labels = torch.empty(0, dtype=torch.int64, device=job.device)

    def learn(self, task: Task) -> None:
        super().learn(task)
        images, labels = task.train
        queries, order = self.in_batches(self.vit, images), torch.randperm(len(labels))
        self.keys[task.number] = self._off_basis(self.keys[task.number])
        self._extend_basis(queries[order[: cases.QUERIES]])
        kept = order[: cases.PROTOTYPES]
        self.prototypes = torch.cat([self.prototypes, self.features(images, queries)[kept]])
        self.prototype_labels = torch.cat([self.prototype_labels, labels[kept]])

    def trained(self) -> list[Tensor]:
        return [self.keys[self.task.number], self.prompts[self.task.number], self.router]

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        margins = self._margins(torch.cat([features.detach(), self.prototypes]))
        is_own = F.one_hot(torch.cat([labels, self.prototype_labels]), margins.shape[1]).float()
        shares = cases.POSITIVE * is_own + (1 - cases.POSITIVE) * (1 - is_own)
        losses = F.binary_cross_entropy_with_logits(margins, is_own, shares, reduction="none")
        return super().loss(features, labels) + losses.sum(1).mean()

    def cosines(self, queries: Tensor) -> Tensor:
        *old, new = self.keys[: self.task.number + 1]
        keys = torch.cat([*old, self._off_basis(new) if new.requires_grad else new], 1)
        return torch.einsum("bd,lmd->blm", F.normalize(queries), F.normalize(keys, dim=2))

    def logits(self, features: Tensor) -> Tensor:
        size = len(self.task.classes)
        best = self._margins(features).unflatten(1, (-1, size)).amax(2)
        return super().logits(features) + F.logsigmoid(best).repeat_interleave(size, 1)

    def _margins(self, features: Tensor) -> Tensor:
        inside, outside = self.router[: self.task.classes.stop].unbind(1)
        return F.normalize(features) @ (inside - outside).T / cases.TEMPERATURE

    def _off_basis(self, rows: Tensor) -> Tensor:
        return rows - rows @ self.basis.T @ self.basis

    def _extend_basis(self, queries: Tensor) -> None:
        _, values, vectors = torch.linalg.svd(self._off_basis(queries), full_matrices=False)
        missed = values.square().flip(0).cumsum(0).flip(0)
        needed = missed > (1 - cases.ENERGY) * queries.square().sum()
        self.basis = torch.cat([self.basis, vectors[needed]])
