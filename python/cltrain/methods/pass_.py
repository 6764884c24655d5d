"""PASS: prototype augmentation and self-supervision (Zhu et al., 2021)."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain import Batch, InputError, LossTerm, Outputs, Pick, Step, StrategyContext, Task
from cltrain.methods.shared import DrawsOnDevice
from cltrain.options import Count, Positive, Weight


def _turned(new: Pick) -> list[Pick]:
    """The source of the new samples, to which `prepare` adds their rotations."""
    return [new]


class PASS(DrawsOnDevice):
    """Rotations as classes, and noisy class means in place of a memory.

    The model's head has the upright classes, and predicts. A second head has their turns.
    """

    @dataclass(frozen=True)
    class Options:
        temperature: Positive = 0.1
        """It divides the logits in both cross-entropies."""
        prototype_weight: Weight = 10.0
        """Weight of the cross-entropy on features drawn around the old classes' means."""
        prototypes: Count = 64
        """Features that are drawn in a step."""
        distill: Weight = 10.0
        """Weight of the norm of the batch's change of features, which grows with its size."""

    name = "pass"
    capture_blocker = None
    accepts = ()
    has_softmax = False  # Its softmax must span the tasks.
    takes_texts = False
    has_class_state = needs_teacher = True
    starts_from_texts = False  # The turned classes have no names.
    defaults = {"optimizer": "adam", "lr": 1e-3, "batch_size": 64}
    pretrained_defaults = {"temperature": 1.0, "batch_size": 16}

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        shape, width = self.network.example.shape, self.network.feature_width()
        if len(shape) != 4 or shape[2] != shape[3]:
            raise InputError("pass turns its inputs, so it needs square images, and no --freeze")
        self.turns = nn.Linear(width, 3 * sum(context.task_sizes))
        self.sums, self.counts = torch.zeros(0, width + 1, device=self.device).split(width, 1)
        self.radius, self.score_scale = 0.0, 1 / options.temperature

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        ck.nn.grow_linear(self.turns, 3 * sum(self.context.task_sizes), optimizer)

    def prepare(self, step: Step) -> Step:
        batch, drawn = step.batches[_turned], None
        if self.past_classes:
            random: dict[str, Any] = {"generator": self.draws, "device": self.device}
            classes = torch.randint(self.past_classes, (self.options.prototypes,), **random)
            means = (self.sums / self.counts)[classes]
            drawn = means + self.radius * torch.randn(means.shape, **random), classes
        inputs = torch.cat([batch.inputs.rot90(turns, (2, 3)) for turns in range(4)])
        labels, whole = batch.labels.repeat(4), batch.whole and 4 * batch.whole
        return step.with_batch(_turned, Batch(inputs, labels, labels, whole=whole, drawn=drawn))

    def cross_entropy(self, outputs: Outputs, targets: Tensor) -> Tensor:
        """Over the four turns of each class so far. Turn k of class y is the target 4·y + k."""
        seen = self.seen_classes
        turned = self.turns(outputs.features)[:, : 3 * seen].unflatten(1, (seen, 3))
        logits = torch.cat([outputs.logits[:, :seen, None], turned], 2).flatten(1)
        return F.cross_entropy(logits / self.options.temperature, targets)

    def main_term(self) -> LossTerm:
        return LossTerm(self.on_rotations, _turned)

    def on_rotations(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The cross-entropy of each image in its four turns."""
        turns = torch.arange(len(batch.labels), device=self.device) // (len(batch.labels) // 4)
        return self.cross_entropy(outputs, 4 * batch.labels + turns)

    def terms(self) -> list[LossTerm]:
        return [LossTerm(self.remembering, _turned)] if self.tasks_done else []

    def remembering(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The cross-entropy of the drawn features, and the distance from the teacher's features."""
        assert batch.teacher is not None
        (features, classes), options = batch.drawn, self.options
        drawn = self.cross_entropy(self.network.from_features(features), 4 * classes)
        moved = torch.linalg.vector_norm(outputs.features - batch.teacher.features)
        return options.prototype_weight * drawn + options.distill * moved

    def end_task(self, task: Task) -> None:
        features, labels, new = self.features(task.train), task.train.labels, len(task.new_classes)
        self.sums, self.counts = (
            F.pad(total, (0, 0, 0, new)).index_put_((labels,), rows, accumulate=True)
            for total, rows in (
                (self.sums, features),
                (self.counts, torch.ones_like(features[:, :1])),
            )
        )
        if not self.tasks_done:
            squares = (features - (self.sums / self.counts)[labels]).square().mean(1)
            variances = squares / (self.counts[labels, 0] - 1).clamp(min=1)
            self.radius = float(variances.sum() / self.seen_classes) ** 0.5

    def state_dict(self) -> dict[str, Any]:
        means = self.sums, self.counts, self.radius
        return super().state_dict() | {"turns": self.turns.state_dict(), "means": means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.turns.load_state_dict(state["turns"])
        self.sums, self.counts, self.radius = state["means"]
