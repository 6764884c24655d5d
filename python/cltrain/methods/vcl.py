"""Variational continual learning (Nguyen et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from clkernels.objective import GaussianEntropy
from cltrain import Batch, LossTerm, Outputs, Step, Strategy, StrategyContext, Task
from cltrain.methods.shared import flat, generator_state, regrown, restore_generator
from cltrain.options import Positive, Weight


class VCL(Strategy):
    """Variational continual learning.

    The model's weights are the means of a mean-field Gaussian, and each task's posterior is the
    next one's prior. A step draws one network for all its batches. Predictions use the means.
    """

    @dataclass(frozen=True)
    class Options:
        kl_weight: Weight = 0.1
        """Weight of the KL from the last task's posterior. 1 is the evidence bound."""
        variance: Positive = 1e-4
        """Each weight's variance at the start."""
        backbone_variance: Positive | None = None
        """The same for all weights but the head's. If not given: 1e-8 for a pretrained model."""
        variance_speed: Positive = 10.0
        """Multiplies the log-variances' parameters, so that they can learn in a few epochs."""

    name = "vcl"
    capture_blocker = None
    accepts = ("cpr",)
    joins_batches = True
    starts_from_texts = False  # Its first prior would pull such rows to zero.
    defaults = {"optimizer": "adam", "lr": 1e-3}

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.means = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.sizes = [mean.numel() for mean in self.means.values()]
        self.spread = torch.nn.Parameter(torch.zeros_like(flat(self.means.values())))
        if options.backbone_variance is not None:
            backbone = set(self.network.backbone_parameters())
            start = math.log(options.backbone_variance / options.variance) / options.variance_speed
            for mean, part in zip(
                self.means.values(), self.spread.detach().split(self.sizes), strict=True
            ):
                part.fill_(start if mean in backbone else 0)
        self.prior = torch.zeros_like(self.spread), torch.zeros_like(self.spread)
        self.samples = 1
        self.noise = torch.Generator(self.device).manual_seed(context.generator.initial_seed())

    def generators(self) -> list[torch.Generator]:
        return [self.noise]

    @torch.no_grad()
    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        before, self.sizes = self.sizes, [mean.numel() for mean in self.means.values()]
        vectors = self.spread, *self.prior
        spread, mean, log_variance = (regrown(v, before, self.means.values()) for v in vectors)
        self.prior = mean, log_variance
        self.spread.set_(spread)  # type: ignore[call-overload]
        optimizer.state.pop(self.spread, None)

    def log_variance(self) -> Tensor:
        """The logarithm of each weight's variance, as one vector."""
        return math.log(self.options.variance) + self.options.variance_speed * self.spread

    def terms(self) -> list[LossTerm]:
        return [LossTerm(self.from_prior)]

    def from_prior(self, _batch: Batch, _outputs: Outputs) -> Tensor:
        """The KL divergence from the prior, as one sample's share of it."""
        means, weight = flat(self.means.values()), self.options.kl_weight / self.samples
        return weight * GaussianEntropy.between(means, self.log_variance(), *self.prior)

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.samples = len(task.train)

    def prepare(self, step: Step) -> Step:
        noise = torch.empty_like(self.spread).normal_(generator=self.noise)
        return step.with_each_batch(noise=[noise] * len(step.batches))

    def forward(self, batch: Batch) -> Outputs:
        if batch.noise is None:
            return super().forward(batch)
        offsets = ((0.5 * self.log_variance()).exp() * batch.noise).split(self.sizes)
        pairs = zip(self.means.items(), offsets, strict=True)
        drawn = {name: mean + offset.view(mean.shape) for (name, mean), offset in pairs}
        return self.network(batch.inputs, weights=drawn)

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        self.prior = flat(self.means.values()), self.log_variance()

    def state_dict(self) -> dict[str, Any]:
        parts = self.spread.detach(), self.prior, self.samples, generator_state(self.noise)
        return {"posterior": parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        spread, self.prior, self.samples, noise = state["posterior"]
        self.spread.detach().copy_(spread)
        restore_generator(self.noise, noise)
