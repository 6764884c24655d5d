import math
from typing import Any

import torch
from torch import Tensor

from clkernels.objective import GaussianEntropy
from cltrain.config.options import VCLOptions
from cltrain.data.generators import generator_state, restore_generator
from cltrain.data.tasks import Task
from cltrain.models.network import Outputs
from cltrain.strategy.base import Setting, Strategy
from cltrain.strategy.step import Step
from cltrain.strategy.terms import Batch, Term, WeightTerm, flat, new_samples, regrown


class VCL(Strategy):
    """Variational Continual Learning (Nguyen et al., 2018): the last posterior is the next prior.

    The model's weights are the means of a mean-field Gaussian. A step draws one network from it,
    and predictions use the means.
    """

    options: VCLOptions

    def __init__(self, setting: Setting, options: VCLOptions) -> None:
        super().__init__(setting, options)
        self.means = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.spread = torch.nn.Parameter(torch.zeros_like(flat(self.means.values())))
        self.prior = torch.zeros_like(self.spread), torch.zeros_like(self.spread)
        self.samples = 1
        device = self.spread.device
        self.noise = torch.Generator(device).manual_seed(setting.generator.initial_seed())

    def parameters(self) -> list[Tensor]:
        return [*super().parameters(), self.spread]

    def generators(self) -> list[torch.Generator]:
        return [*super().generators(), self.noise]

    @torch.no_grad()
    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        before = [mean.numel() for mean in self.means.values()]
        super().make_room(sizes, tasks, optimizer)
        own = self.spread, *self.prior
        spread, mean, log_variance = (regrown(v, before, self.means.values()) for v in own)
        self.prior = mean, log_variance
        self.spread.set_(spread)  # type: ignore[call-overload]
        optimizer.state.pop(self.spread, None)

    def log_variance(self) -> Tensor:
        return math.log(self.options.variance) + self.options.variance_speed * self.spread

    def terms(self) -> list[Term]:
        def from_prior() -> Tensor:
            means = flat(self.means.values())
            return GaussianEntropy.between(means, self.log_variance(), *self.prior)

        return [WeightTerm(from_prior, self.options.kl_weight / self.samples)]

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.samples = len(task.train)
        super().begin_task(task, optimizer)

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        step = super().draw(inputs, labels)
        noise = torch.empty_like(self.spread).normal_(generator=self.noise)
        return step._replace(batches={new_samples: step.batches[new_samples]._replace(noise=noise)})

    def forward(self, batch: Batch) -> Outputs:
        assert batch.noise is not None
        sizes = [mean.numel() for mean in self.means.values()]
        offsets = ((0.5 * self.log_variance()).exp() * batch.noise).split(sizes)
        pairs = zip(self.means.items(), offsets, strict=True)
        drawn = {name: mean + offset.view(mean.shape) for (name, mean), offset in pairs}
        return self.network.in_step(batch.inputs, weights=drawn)

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        self.prior = flat(self.means.values()), self.log_variance()
        super().end_task(task)

    def state_dict(self) -> dict[str, Any]:
        own = self.spread.detach(), self.prior, self.samples, generator_state(self.noise)
        return super().state_dict() | {"posterior": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        spread, self.prior, self.samples, noise = state["posterior"]
        self.spread.detach().copy_(spread)
        restore_generator(self.noise, noise)
