"""Routing a sample to its task's head: KOPPA's one-versus-all head, and what may take its place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import Batch, InputError, LossTerm, Outputs, Plugin, Strategy, Task
from cltrain.methods.shared import (
    COSINE_SCALE,
    Classes,
    best_within,
    cosine_decay,
    mask_of,
    mean_directions,
)
from cltrain.options import Positive, Share, Size

_REFIT_BATCH = 256


def _margins(head: ck.nn.OVAHead, features: Tensor) -> Tensor:
    """The logit of each class against all others."""
    return ck.etf_logits(features, head.weight[:, 0] - head.weight[:, 1]) / head.temperature


def _best_of_task(head: ck.nn.OVAHead, features: Tensor) -> Tensor:
    """For each class, the highest margin among the classes of its task."""
    parts = _margins(head, features).split(head.task_sizes, 1)
    return torch.cat([part.amax(1, keepdim=True).expand_as(part) for part in parts], 1)


class SoftmaxHead(ck.nn.OVAHead):
    """The ablation: the same weights and prototypes, under one cross-entropy over all classes."""

    def loss_on(self, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(_margins(self, features), labels)


class ClassStatistics(ck.nn.ClassGaussians):
    """Gaussians of the normalised features, with one covariance that is shrunk."""

    def __init__(self, width: int, shrinkage: float) -> None:
        super().__init__(width, shared=True)
        self.shrinkage, self.root, self.directions = shrinkage, torch.eye(width), self.means

    def update(self, features: Tensor, labels: Tensor) -> None:
        super().update(features, labels)
        covariance = self.scatter.cpu().double() / float(self.counts.sum())
        # The floor is for classes of one sample, which have no spread at all.
        variance = max(float(covariance.diagonal().mean()), 1e-8)
        covariance = covariance.lerp(variance * torch.eye(len(covariance)).double(), self.shrinkage)
        root = torch.linalg.cholesky_ex(covariance).L
        self.directions = torch.cholesky_solve(self.means.cpu().double().T, root).T.to(self.means)
        self.root = root.to(self.means)

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Features and their labels, from all classes alike."""
        labels = torch.randint(len(self.means), (count,), generator=generator).to(self.means.device)
        noise = torch.randn(count, len(self.root), generator=generator).to(self.root)
        return self.means[labels].addmm_(noise, self.root.T), labels

    def logits(self, features: Tensor) -> Tensor:
        """Each class's log-density, up to a term that they all share."""
        offsets = -0.5 * (self.means * self.directions).sum(1)
        return F.linear(F.normalize(features.float()), self.directions, offsets)

    def stored(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in ("means", "scatter", "root", "directions")}
        return parts | {"count": float(self.counts.sum())}

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("means", "scatter", "root", "directions"):
            setattr(self, name, state[name])
        # No class comes back, so only the sum of the counts matters.
        self.counts = torch.full_like(self.means[:, 0], state["count"] / max(1, len(self.means)))


class OVAPlugin(Plugin):
    """KOPPA's router.

    It only reads the features, so the prompts train the same with it and without it.
    """

    @dataclass(frozen=True)
    class Options:
        router: Literal["ova", "ce", "prototypes", "none"] = "ova"
        """ova, ce for a softmax head in its place, prototypes for their class means, or none."""
        temperature: Positive = 0.05
        """The temperature of the router's head."""
        positive: Share = 0.6
        """The share of the OVA loss that is on a sample's own class."""
        prototypes: Size = 100
        """Features that are kept of each task."""
        balanced: bool = True
        """Keep as many prototypes of each class."""
        refit: Size = 0
        """Steps that the router takes after each task, on all classes alike."""
        refit_on: Literal["statistics", "prototypes"] = "statistics"
        """statistics for features drawn from each class's Gaussian, or prototypes."""
        refit_lr: Positive = 0.01
        """Adam's first learning rate in those steps."""
        calibration: Literal["none", "softmax", "statistics"] = "none"
        """softmax normalises each task's logits. statistics replaces them by the Gaussians'."""
        shrinkage: Share = 0.5
        """How far the Gaussians' shared covariance is shrunk toward a multiple of the identity."""

    name = "ova"
    capture_blocker = None
    relearns_classes = False
    predicts_by_scores = True
    ops = "ova_loss", "ova_predict", "etf_logits", "etf_logits_backward"

    def __init__(self, strategy: Strategy, options: Options) -> None:
        super().__init__(strategy, options)
        width = strategy.network.feature_width()
        _check(options, max(strategy.context.task_sizes))
        kind = SoftmaxHead if options.router == "ce" else ck.nn.OVAHead
        self.head = kind(width, temperature=options.temperature, positive=options.positive)
        self.statistics = None
        if options.calibration == "statistics" or (
            options.refit and options.refit_on == "statistics"
        ):
            self.statistics = ClassStatistics(width, options.shrinkage)
        self.generator = torch.Generator().manual_seed(
            strategy.context.generator.initial_seed() + 1
        )
        self.score_scale = COSINE_SCALE if options.router == "prototypes" else 1.0
        self.trains = options.router in ("ova", "ce")
        self.head.requires_grad_(self.trains)

    def terms(self) -> list[LossTerm]:
        return [LossTerm(self.head_loss)] if self.trains else []

    def head_loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The router's loss on the new samples and on the prototypes."""
        features, labels = outputs.features, batch.labels
        if batch.whole is not None:  # beside one rank's share, the prototypes would weigh too much
            features, labels = (
                self.strategy.ranks.whole(c, batch.whole) for c in (features, labels)
            )
        return self.head.loss(features, labels)

    def begin_task(self, task: Task) -> None:
        self.head.grow(len(task.new_classes))

    def end_task(self, task: Task) -> None:
        options, labels = self.options, task.train.labels
        if options.router == "none" and self.statistics is None:
            return
        features = self.strategy.features(task.train)
        self.head.remember(
            features,
            labels,
            options.prototypes,
            balanced=options.balanced,
            generator=self.generator,
        )
        if self.statistics is not None:
            self.statistics.update(F.normalize(features), labels)
        if self.trains and options.refit:
            self._refit()

    def _refit(self) -> None:
        """Training leaves the head biased to the last task. Here all classes count alike."""
        head, options = self.head, self.options
        optimizer = torch.optim.Adam(head.parameters())
        for step in range(options.refit):
            optimizer.param_groups[0]["lr"] = options.refit_lr * cosine_decay(step, options.refit)
            stored = head.prototypes, head.prototype_labels
            if self.statistics is not None and options.refit_on == "statistics":
                stored = self.statistics.sample(_REFIT_BATCH, self.generator)
            optimizer.zero_grad()
            head.loss_on(*stored).backward()
            optimizer.step()

    def scores(self, outputs: Outputs) -> Tensor:
        logits = self.logits(outputs)
        if not self.trains:
            return logits
        best = _best_of_task(self.head, outputs.features)
        return logits + (F.logsigmoid(best) if self.options.router == "ova" else best)

    def predict(self, outputs: Outputs, allowed: Sequence[Classes]) -> list[Tensor]:
        if self.options.router != "ova" or type(self).scores is not OVAPlugin.scores:
            return best_within(self.scores(outputs), allowed)
        logits = self.logits(outputs)
        barred = (~mask_of(classes, logits.shape[1], logits.device) for classes in allowed)
        return [
            self.head.predict(outputs.features, logits.masked_fill(b, -math.inf)) for b in barred
        ]

    def logits(self, outputs: Outputs) -> Tensor:
        """The logits of the classes so far, before the tasks' scores are added."""
        head, features = self.head, outputs.features
        if self.options.router == "prototypes":  # the cosine with each class's mean prototype
            means = mean_directions(head.prototypes, head.prototype_labels, len(head.weight))
            return ck.etf_logits(features, means)
        if self.statistics is not None and self.options.calibration == "statistics":
            return self.statistics.logits(features)
        logits = outputs.logits[:, : len(head.weight)]
        if self.options.calibration == "softmax":
            return torch.cat([part.log_softmax(1) for part in logits.split(head.task_sizes, 1)], 1)
        return logits

    def state_dict(self) -> dict[str, Any]:
        return {
            "head": self.head.state_dict(),
            "statistics": None if self.statistics is None else self.statistics.stored(),
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        if self.statistics is not None:
            self.statistics.restore(state["statistics"])
        self.generator.set_state(state["generator"].cpu())


def _check(options: OVAPlugin.Options, largest_task: int) -> None:
    by_prototypes = options.router == "prototypes"
    if by_prototypes and options.calibration != "none":
        raise InputError("the router prototypes reads no logits, so it takes no calibration")
    alone = by_prototypes or (options.refit and options.refit_on == "prototypes")
    if alone and options.prototypes < largest_task:
        raise InputError(
            f"{options.prototypes} prototypes a task would leave one of its {largest_task} classes "
            "with none to be known by: raise prototypes"
        )
