"""Coreset selection by reducible loss (Tong et al., 2025)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain import FEATURE_BATCH, LossTerm, Network, Samples, StrategyContext, Task, from_targets
from cltrain.methods.shared import KeepsFirstWeights, constant, fit
from cltrain.options import Count, Positive, Weight

_REFERENCE_BATCH = 32


class CSReL(KeepsFirstWeights):
    """Replay of the samples with the most reducible loss.

    A sample is stored if a model of the samples chosen so far gets it wrong, and a model of the
    whole task gets it right. So neither easy samples nor wrong labels are stored.
    """

    @dataclass(frozen=True)
    class Options:
        alpha: Weight = 4.0
        """Weight of the cross-entropy on replayed samples."""
        reference_epochs: Count = 10
        """Epochs of the model of the whole task."""
        reference_lr: Positive = 3e-3
        """Its learning rate."""
        rounds: Count = 40
        """Rounds of the selection."""
        steps: Count = 7
        """Steps of a fresh model on the chosen samples after each round."""
        selection_lr: Positive = 5e-3
        """Their learning rate."""

    name = "csrel"
    capture_blocker = None
    fills_memory = True
    pretrained_defaults = {"alpha": 1.0}

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.sizes: list[int] = []
        """Each task's number of training samples."""
        self.references: list[Tensor] = []
        """For each task, the reference losses of its stored samples, in the memory's order."""

    def terms(self) -> list[LossTerm]:
        return [from_targets(self.label_loss, self.memory.labels, self.options.alpha)]

    def end_task(self, task: Task) -> None:
        twin, options = self.network.frozen_copy(), self.options
        for copied, param in zip(twin.model.parameters(), self.model.parameters(), strict=True):
            copied.requires_grad_(param.requires_grad)
        steps = options.reference_epochs * math.ceil(len(task.train) / _REFERENCE_BATCH)
        self.retrain(twin, task.train, steps, _REFERENCE_BATCH, options.reference_lr)
        self.sizes.append(len(task.train))
        candidates, start = [], 0
        for reference in self.references:
            stop = start + len(reference)
            candidates.append(self.memory.samples()[start:stop] if stop > start else task.train[:0])
            start = stop
        candidates.append(task.train)
        self.references.append(self.losses_of(twin, task.train))
        kept = []
        for index, (samples, size) in enumerate(zip(candidates, self.sizes, strict=True)):
            quota, reference = (
                self.memory.capacity * size // sum(self.sizes),
                self.references[index],
            )
            rows = self.selected(twin, samples, reference, quota)
            self.references[index] = reference[rows]
            kept.append(samples[rows.to(self.device)].held())
        if any(map(len, kept)):
            self.memory.replace(Samples.joined(kept))
        else:
            self.memory.buffer.clear()

    def selected(self, twin: Network, samples: Samples, reference: Tensor, quota: int) -> Tensor:
        """The rows of up to `quota` samples, chosen in rounds that keep the classes level."""
        if quota >= len(samples):
            return torch.arange(len(samples))
        labels, options = samples.labels.cpu(), self.options
        is_chosen, rounds = torch.zeros(len(labels), dtype=torch.bool), min(options.rounds, quota)
        for done in range(1, rounds + 1):
            chosen = samples[is_chosen.nonzero()[:, 0].to(self.device)].held()
            self.retrain(twin, chosen, options.steps, FEATURE_BATCH, options.selection_lr)
            gains = (self.losses_of(twin, samples) - reference).masked_fill(is_chosen, torch.inf)
            is_chosen[_level_best(gains, labels)[: quota * done // rounds]] = True
        return is_chosen.nonzero()[:, 0]

    def retrain(self, twin: Network, samples: Samples, steps: int, batch: int, rate: float) -> None:
        """Trains the twin from the run's first weights."""
        twin.model.load_state_dict(self.first_weights)
        # BatchNorm cannot train on one sample.
        twin.model.train(len(samples) > 1 and not twin.keeps_eval_mode)

        def loss() -> Tensor:
            rows = torch.randperm(len(samples), generator=self.context.generator)[:batch]
            drawn = samples[rows.to(self.device)]
            return F.cross_entropy(twin(self.transform.plain(drawn.inputs)).logits, drawn.labels)

        trained = [param for param in twin.model.parameters() if param.requires_grad]
        fit(torch.optim.SGD(trained, rate), loss, steps if len(samples) else 0, constant)

    @torch.no_grad()
    def losses_of(self, twin: Network, samples: Samples) -> Tensor:
        """Each sample's cross-entropy, on the CPU."""
        twin.model.eval()
        parts = (
            F.cross_entropy(twin(self.transform.plain(inputs)).logits, labels, reduction="none")
            for inputs, labels in samples.batches(FEATURE_BATCH)
        )
        return torch.cat(list(parts)).cpu()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sizes": self.sizes, "references": self.references}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.sizes, self.references = state["sizes"], [part.cpu() for part in state["references"]]


def _level_best(gains: Tensor, labels: Tensor) -> Tensor:
    """All rows: first each class's best, then each one's second best, and so on."""
    order = gains.argsort(descending=True, stable=True)
    ordered, by_class = labels[order].sort(stable=True)
    ranks = torch.empty_like(order)
    ranks[by_class] = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return order[ranks.argsort(stable=True)]
