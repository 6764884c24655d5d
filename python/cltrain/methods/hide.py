"""HiDe-Prompt (Wang et al., 2023)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain import Batch, LossTerm, Outputs, StrategyContext, Task
from cltrain.methods.shared import PromptStrategy, StartOptions, balanced_rows, fit
from cltrain.options import Count, Even, Fraction, Positive, Size, Weight

_REFIT_BATCH, _ROUTER_BATCH, _LLOYD_STEPS = 120, 24, 10


class HiDePrompt(PromptStrategy):
    """A prompt for each task, and a classifier that chooses it.

    That classifier and the head are refitted on features drawn around each class's centroids. Each
    sample takes the prompt that is chosen for it alone.
    """

    @dataclass(frozen=True)
    class Options(StartOptions):
        layers: Count = 5
        """The first blocks, which get the prompt."""
        length: Even = 10
        """A prompt's length: half for the keys, half for the values."""
        mixing: Fraction = 0.01
        """The share of the earlier prompts' mean in a task's prompt."""
        contrast: Weight = 0.1
        """Weight of the term that keeps features away from the stored centroids."""
        head_factor: Positive = 0.1
        """The head's learning rate, as a multiple of the prompts'."""
        centroids: Count = 10
        """Centroids of each class."""
        refit_epochs: Size = 30
        """Epochs of each refit. An epoch has a step for each old class."""
        router_epochs: Count = 20
        """Epochs in which the classifier that chooses the prompt learns a task."""
        router_lr: Positive = 5e-4
        """Adam's learning rate in those."""

    name = "hide"
    capture_blocker = None
    accepts = ()
    has_class_state = True
    defaults = {**PromptStrategy.defaults, "lr": 3e-3}

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(
            context, options, options.layers, lambda d: RoutedPool(d, context.task_sizes, options)
        )
        self.pool, width = cast(RoutedPool, self.model.pool), self.network.feature_width()
        blank = torch.zeros(0, width, device=self.device)
        self.prompted = self.plain = Centroids(blank, blank, blank[:, 0].long())

    def rate_factors(self) -> list[tuple[Sequence[Tensor], float]]:
        return [(list(self.model.head.parameters()), self.options.head_factor)]

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        self.pool.extend_tasks(self.context.task_sizes)

    @torch.no_grad()
    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().begin_task(task, optimizer)
        self.pool.task = task.index
        self.pool.prompts[task.index] = self.pool.prompts[max(0, task.index - 1)]

    def terms(self) -> list[LossTerm]:
        return [LossTerm(self.contrast)] if self.options.contrast else []

    def contrast(self, _batch: Batch, outputs: Outputs) -> Tensor:
        """Each of the centroids and features must be more like itself than like the others."""
        rows = torch.cat([self.prompted.means, outputs.features])
        places = torch.arange(len(rows), device=self.device)
        return self.options.contrast * F.cross_entropy(rows @ rows.T / 0.8, places)

    def end_task(self, task: Task) -> None:
        pool, labels, options = self.pool, task.train.labels, self.options
        pool.prompts.detach()[pool.task] = pool.mixture().detach()
        pool.route = pool.task
        features, queries = self.features(task.train), self.queries(task.train)
        pool.route, pool.classes, self._last_features = None, self.seen_classes, None
        self.prompted = self.prompted.added(
            features, labels, options.centroids, self.context.generator
        )
        self.plain = self.plain.added(queries, labels, options.centroids, self.context.generator)

        def on_this_task() -> Tensor:
            rows = torch.randint(
                len(labels), (_ROUTER_BATCH,), generator=self.context.generator
            ).to(self.device)
            logits = pool.router(queries[rows])[:, self.past_classes : self.seen_classes]
            return F.cross_entropy(logits, labels[rows] - self.past_classes)

        optimizer = torch.optim.Adam(
            pool.router.requires_grad_(True).parameters(), options.router_lr
        )
        fit(optimizer, on_this_task, options.router_epochs * math.ceil(len(labels) / _ROUTER_BATCH))
        self.refit(self.model.head, self.prompted)
        self.refit(pool.router, self.plain)
        pool.router.requires_grad_(False)

    def refit(self, classifier: nn.Module, centroids: "Centroids") -> None:
        """Trains a classifier of all classes so far on equal draws from their Gaussians."""
        labels, generator = centroids.labels.cpu(), self.context.generator

        def loss() -> Tensor:
            rows = balanced_rows(labels, _REFIT_BATCH, generator).to(self.device)
            noise = torch.randn(_REFIT_BATCH, centroids.means.shape[1], generator=generator)
            drawn = centroids.means[rows] + centroids.spreads[rows] * noise.to(self.device)
            return F.cross_entropy(
                classifier(drawn)[:, : self.seen_classes], centroids.labels[rows]
            )

        optimizer = torch.optim.SGD(classifier.parameters(), 0.005, momentum=0.9, weight_decay=5e-4)
        fit(optimizer, loss, self.options.refit_epochs * self.past_classes)

    def state_dict(self) -> dict[str, Any]:
        centroids = tuple(self.prompted), tuple(self.plain)
        return {"progress": (self.pool.task, self.pool.classes), "centroids": centroids}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pool.task, self.pool.classes = state["progress"]
        self.prompted, self.plain = (Centroids(*stored) for stored in state["centroids"])


class Centroids(NamedTuple):
    """Gaussians with diagonal covariances, several for each class."""

    means: Tensor
    spreads: Tensor
    labels: Tensor

    def added(
        self, features: Tensor, labels: Tensor, count: int, generator: torch.Generator
    ) -> "Centroids":
        """With up to `count` more for each of these classes, by k-means."""
        found, features, labels = [], features.cpu(), labels.cpu()
        for label in labels.unique():
            rows = features[labels == label]
            means = rows[torch.randperm(len(rows), generator=generator)[:count]]
            for _ in range(_LLOYD_STEPS):
                members = F.one_hot(
                    torch.cdist(rows, means).argmin(1).unique(return_inverse=True)[1]
                )
                weights = (members / members.sum(0)).T
                means = weights @ rows
            variances = weights @ (rows - members.float() @ means).square()
            found.append((means, (variances + 1e-4).sqrt(), label.expand(len(means))))
        columns = zip(self, zip(*found, strict=True), strict=True)
        return Centroids(*(torch.cat([old, torch.cat(new).to(old)]) for old, new in columns))


class RoutedPool(nn.Module):
    """The tasks' prompts, and the classifier of queries that chooses among them."""

    tasks: Tensor

    def __init__(self, width: int, task_sizes: Sequence[int], options: HiDePrompt.Options) -> None:
        super().__init__()
        self.mixing, self.task, self.classes = options.mixing, 0, 1
        self.route: int | None = None
        """A task whose prompt all samples get. It is set only for that task's training samples."""
        shape = len(task_sizes), options.layers, options.length, width
        self.prompts = nn.Parameter(torch.empty(shape).uniform_(-1, 1))
        self.router = _Router(width, sum(task_sizes)).requires_grad_(False)
        self.register_buffer("tasks", torch.repeat_interleave(torch.tensor(task_sizes)))

    @torch.no_grad()
    def extend_tasks(self, task_sizes: Sequence[int]) -> None:
        """Makes room for more tasks."""
        grown = F.pad(self.prompts, (0, 0) * 3 + (0, len(task_sizes) - len(self.prompts)))
        self.prompts.set_(grown)  # type: ignore[call-overload]
        self.tasks = torch.repeat_interleave(torch.tensor(task_sizes)).to(self.tasks)
        ck.nn.grow_linear(self.router.head, sum(task_sizes))

    def mixture(self) -> Tensor:
        """The current task's prompt, with a little of the earlier ones."""
        current, earlier = self.prompts[self.task], self.prompts[: self.task].detach()
        return current.lerp(earlier.mean(0), self.mixing) if self.task else current

    def forward(self, queries: Tensor) -> Mapping[int, Tensor]:
        if self.training or self.route is not None:
            prompt = self.mixture() if self.route is None else self.prompts[self.route]
            chosen = prompt.expand(queries.shape[0], -1, -1, -1)
        else:
            chosen = self.prompts[self.tasks[self.router(queries)[:, : self.classes].argmax(1)]]
        return dict(enumerate(chosen.unbind(1)))


class _Router(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, queries: Tensor) -> Tensor:
        return self.head(self.norm(queries + self.hidden(queries)))
