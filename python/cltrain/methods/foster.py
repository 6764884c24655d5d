"""Feature boosting and compression (Wang et al., 2022)."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain import Batch, LossTerm, Outputs, Stage, StrategyContext, Task, all_samples
from cltrain.methods.shared import JoinsBackbones, heads
from cltrain.options import Count, Fraction, Positive


class FOSTER(JoinsBackbones):
    """Boosting by a second backbone, then compression into one.

    A later task first trains the network beside a frozen copy, under one head. The network then
    learns to predict as that pair does, and it alone is scored.
    """

    @dataclass(frozen=True)
    class Options:
        boosting_beta: Fraction = 0.96
        """β of the class weights that divide the logits in boosting. At 0 all weights are 1."""
        compression_beta: Fraction = 0.97
        """β of the class weights that multiply the pair's probabilities in compression."""
        least_count: Count = 20
        """The weights count a smaller class as having so many samples, or no new one would win."""
        compression_epochs: Count | None = None
        """Epochs of the compression. If not given: as many as in boosting."""
        compression_weight: Positive = 4.0
        """Weight of its loss. The paper's is 1, and the default makes up for the temperature."""
        warm_start: bool = True
        """Start it from the boosted backbone. The paper goes back to the last task's network."""
        temperature: Positive = 2.0
        """The temperature of both distillations."""

    name = "foster"
    capture_blocker = None

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.weights = torch.ones(2, 0, device=self.device)
        """Each class's weight in boosting, and in compression."""

    def is_joined(self) -> bool:
        return bool(self.frozen) and not self.context.stage

    def build_for_task(self) -> None:
        self.frozen.clear()
        super().build_for_task()

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().begin_task(task, optimizer)
        options, labels = self.options, self.task_and_memory(task).labels
        counts = labels.cpu().bincount(minlength=self.seen_classes).clamp(min=options.least_count)
        betas = options.boosting_beta, options.compression_beta
        self.weights = torch.stack([class_weights(counts, beta) for beta in betas]).to(self.device)

    def later_stages(self) -> list[Stage]:
        compression = Stage(self.begin_compression, self.options.compression_epochs, weight_decay=0)
        return [compression] if self.tasks_done else []

    @torch.no_grad()
    def begin_compression(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        """Freezes the boosted pair with its head, and makes the network the student."""
        self.frozen.append(self.frozen_copy())
        self.head.requires_grad_(False)
        optimizer.state.clear()
        own = self.network.linear_head()
        if self.options.warm_start:  # This head equals the pair's if both backbones agree.
            rows = self.head.weight.unflatten(1, (2, -1)).sum(1)
            heads.write(own, range(len(rows)), rows, self.head.bias)
        else:
            self.network.load(self.frozen[0].model.state_dict())
            heads.draw(own, task.new_classes, self.context.generator)

    def main_term(self) -> LossTerm:
        if not self.frozen:
            return super().main_term()
        return LossTerm(self.compression if self.context.stage else self.boosting, all_samples)

    def boosting(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The adjusted cross-entropy, the auxiliary one, and distillation of the old classes."""
        logits, past = outputs.logits, self.past_classes
        taught = self.frozen[0].from_features(self.frozen_features(batch)).logits
        return (
            F.cross_entropy(logits / self.weights[0], batch.labels)
            + F.cross_entropy(self.auxiliary_logits(outputs), batch.labels)
            + self.distillation(logits[:, :past], taught[:, :past])
        )

    def compression(self, batch: Batch, outputs: Outputs) -> Tensor:
        taught, shift = self.head(self.frozen_features(batch)), self.weights[1].log()
        return self.options.compression_weight * self.distillation(outputs.logits, taught, shift)

    def distillation(self, logits: Tensor, taught: Tensor, shift: Tensor | float = 0.0) -> Tensor:
        temperature = self.options.temperature
        return F.cross_entropy(logits / temperature, (taught / temperature + shift).softmax(1))

    def end_task(self, task: Task) -> None:
        self.frozen.clear()
        super().end_task(task)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights = state["weights"]


def class_weights(counts: Tensor, beta: float) -> Tensor:
    """(1 − β) / (1 − β^count), scaled to a mean of 1."""
    weights = 1 / (1 - beta ** counts.double())
    return (weights / weights.mean()).float()
