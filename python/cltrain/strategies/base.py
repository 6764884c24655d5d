"""What every method shares. A step is `draw`, then `loss` once or more, then `record`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cltrain.data.dataset import Samples
from cltrain.data.tasks import Task
from cltrain.data.transform import Transform
from cltrain.strategies.memory import Memory
from cltrain.strategies.objective import (
    Batch,
    NegativeEntropy,
    OutputTerm,
    Source,
    Term,
    new_samples,
)


@dataclass(frozen=True)
class Step:
    """All that is random in one step."""

    stored: Samples
    """The new samples, without augmentation."""
    batches: dict[Source, Batch]
    """By source. The first one starts with the new samples."""


class Loss(NamedTuple):
    total: Tensor
    logits: Tensor
    """Of the new samples."""


class Strategy:
    def __init__(
        self, model: nn.Module, options: Any, transform: Transform, memory: Memory
    ) -> None:
        self.model = model
        self.options = options
        self.transform = transform
        self.memory = memory
        # One pass over all batches is quicker, but it would change BatchNorm's statistics.
        self._joins_passes = not any(hasattr(module, "running_mean") for module in model.modules())

    def main_term(self) -> Term:
        """The term on the new samples."""
        return OutputTerm(NegativeEntropy(), new_samples)

    def terms(self) -> list[Term]:
        """What the method adds to it."""
        return []

    @functools.cached_property
    def objective(self) -> list[Term]:
        return [self.main_term(), *self.terms()]

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        pass

    def training_samples(self, task: Task) -> Samples:
        return task.train

    def draw(self, inputs: Tensor, labels: Tensor) -> Step:
        new = Batch(self.transform.augmented(inputs), labels)
        sources = dict.fromkeys(term.source for term in self.objective)
        batches = {source: batch for source in sources if (batch := source(new)) is not None}
        return Step(Samples(inputs, labels), batches)

    def loss(self, step: Step) -> Loss:
        """Changes nothing of the strategy, so it may be called again at other weights."""
        inputs = [batch.inputs for batch in step.batches.values()]
        if self._joins_passes and len(inputs) > 1:
            outputs = self.model(torch.cat(inputs)).split([len(part) for part in inputs])
        else:
            outputs = [self.model(part) for part in inputs]
        by_source = dict(zip(step.batches, outputs, strict=True))
        first, *others = (
            term(step.batches[term.source], by_source[term.source])
            for term in self.objective
            if term.source in step.batches
        )
        return Loss(sum(others, first), outputs[0][: len(step.stored)])

    def record(self, step: Step, logits: Tensor) -> None:
        """`logits` are the new samples', from before the step changed the weights."""

    def end_task(self, task: Task) -> None:
        pass

    def predict(self, inputs: Tensor, choices: Sequence[range]) -> list[Tensor]:
        """For each range of classes, each sample's best class within it."""
        logits = self.model(inputs)
        return [logits[:, c.start : c.stop].argmax(1) + c.start for c in choices]

    def state_dict(self) -> dict[str, Any]:
        """The method's own state, the model's aside."""
        return {"memory": self.memory.state_dict(), "crops": self.transform.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory.load_state_dict(state["memory"])
        self.transform.generator.set_state(state["crops"])
