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
    goes back to the copy's weights, and learns to predict as the pair does. It alone is scored.
    """

    @dataclass(frozen=True)
    class Options:
        boosting_beta: Fraction = 0.96
        """β of the class weights that divide the logits in boosting. At 0 all weights are 1."""
        compression_beta: Fraction = 0.97
        """β of the class weights that multiply the pair's probabilities in compression."""
        compression_epochs: Count | None = None
        """Epochs of the compression. If not given: as many as in boosting."""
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
        labels = [task.train.labels, *([self.memory.samples().labels] if len(self.memory) else [])]
        counts = torch.cat(labels).cpu().bincount(minlength=self.seen_classes)
        betas = self.options.boosting_beta, self.options.compression_beta
        self.weights = torch.stack([class_weights(counts, beta) for beta in betas]).to(self.device)

    def later_stages(self) -> list[Stage]:
        compression = Stage(self.begin_compression, self.options.compression_epochs, weight_decay=0)
        return [compression] if self.tasks_done else []

    def begin_compression(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        """Freezes the boosted pair with its head, and makes the network the student."""
        self.frozen.append(self.frozen_copy())
        self.head.requires_grad_(False)
        self.network.load(self.frozen[0].model.state_dict())
        heads.draw(self.network.linear_head(), task.new_classes, self.context.generator)
        optimizer.state.clear()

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
        """Distillation of the boosted pair's probabilities, with the class weights."""
        taught = self.head(self.frozen_features(batch))
        return self.distillation(outputs.logits, taught, self.weights[1].log())

    def distillation(self, logits: Tensor, taught: Tensor, shift: Tensor | float = 0.0) -> Tensor:
        """As in the paper, it has no factor of the temperature squared."""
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
    """(1 − β) / (1 − β^count), scaled to a mean of 1. A class without samples counts as one."""
    weights = 1 / (1 - beta ** counts.clamp(min=1).double())
    return (weights / weights.mean()).float()
