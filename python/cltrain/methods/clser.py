"""Complementary learning systems with experience replay (Arani et al., 2022)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from cltrain import Batch, LossTerm, Network, Outputs, Step, StrategyContext, from_targets
from cltrain.methods.shared import DrawsOnDevice
from cltrain.options import Share, Unit, Weight


class CLSER(DrawsOnDevice):
    """CLS-ER: replay toward two moving averages of the network.

    A replayed sample's target is the logits of the average that gives its label more probability.
    The stable average predicts.
    """

    @dataclass(frozen=True)
    class Options:
        consistency: Weight = 0.15
        """Weight of the mean squared error to the targets."""
        stable_decay: Unit = 0.99
        """The share of itself that the stable average keeps in an update."""
        stable_chance: Share = 0.9
        """The probability that a step updates it."""
        plastic_decay: Unit = 0.99
        """The share of itself that the plastic average keeps in an update."""
        plastic_chance: Share = 1.0
        """The probability that a step updates it."""
        span: Share = 0.05
        """After n steps, an update keeps at most 1 − 1/(span·n + 1). The authors' span is 1."""

    name = "clser"
    capture_blocker = None
    accepts = ("cpr",)
    stores = joins_batches = True
    ops = ("multi_add_",)

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.stable, self.plastic = self.network.frozen_copy(), self.network.frozen_copy()
        self.steps = torch.zeros((), dtype=torch.long, device=self.device)

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        for average in (self.stable, self.plastic):
            average.grow(sum(self.context.task_sizes), optimizer)

    def forward(self, batch: Batch) -> Outputs:
        return (self.network if self.training else self.stable)(batch.inputs)

    def main_term(self) -> LossTerm:
        return from_targets(self.label_loss, self.memory.joined)

    def terms(self) -> list[LossTerm]:
        return [LossTerm(self.consistency, self.memory.joined)]

    @torch.no_grad()
    def prepare(self, step: Step) -> Step:
        batch, new = step.batches[self.memory.joined], len(step.stored)
        whole = batch.whole or len(batch.labels)
        own_new = len(range(new)[self.ranks.share]) if step.is_shared else new
        if own_new == len(batch.labels):
            self.logits_of(self.stable, batch.inputs)  # It still needs BatchNorm's statistics.
            return step
        inputs, labels = batch.inputs[own_new:], batch.labels[own_new:, None]
        pair = self.logits_of(self.stable, inputs), self.logits_of(self.plastic, inputs)
        stable, plastic = (logits.log_softmax(1).gather(1, labels) for logits in pair)
        # The engine weighs a rank's term by its share of the whole batch, not of the replayed part.
        weight = whole / len(batch.labels) / (whole - new)
        drawn = torch.where(stable > plastic, *pair), weight
        return step.with_each_batch(drawn=[drawn] * len(step.batches))

    def logits_of(self, average: Network, inputs: Tensor) -> Tensor:
        """A pass in the model's own mode, which is how an average gets BatchNorm's statistics."""
        average.model.train(self.model.training)
        with average.in_step:
            logits = average(inputs).logits
        average.model.eval()
        return logits

    def consistency(self, batch: Batch, outputs: Outputs) -> Any:
        """The mean squared error of the replayed samples, which are the batch's last."""
        if batch.drawn is None:
            return 0
        targets, weight = batch.drawn
        errors = (outputs.logits[-len(targets) :] - targets).square().sum()
        return self.options.consistency * weight / targets.shape[1] * errors

    @torch.no_grad()
    def record(self, step: Step, logits: Tensor) -> None:
        super().record(step, logits)
        options, params = self.options, list(self.model.parameters())
        trained = [param for param in params if param.requires_grad]
        least_share = 1 / (options.span * self.steps.add_(1) + 1)
        draws = torch.rand(2, generator=self.draws, device=self.device)
        for average, decay, is_due in (
            (self.stable, options.stable_decay, draws[0] < options.stable_chance),
            (self.plastic, options.plastic_decay, draws[1] < options.plastic_chance),
        ):
            share = least_share.clamp(min=1 - decay) * is_due
            pairs = zip(average.model.parameters(), params, strict=True)
            following: list[Tensor] = [slow for slow, param in pairs if param.requires_grad]
            torch._foreach_mul_(following, 1 - share)
            ck.multi_add_(following, trained, alpha=share)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.steps.copy_(state["steps"])
