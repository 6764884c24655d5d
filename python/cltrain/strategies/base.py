"""What every method shares. A step is `draw`, then `loss` once or more, then `record`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import clkernels as ck
from clkernels.objective import NegativeEntropy
from cltrain.data.dataset import Samples
from cltrain.data.tasks import Task
from cltrain.data.transform import Transform
from cltrain.models.network import Network, Outputs
from cltrain.strategies.memory import Memory
from cltrain.strategies.objective import (
    Batch,
    OutputTerm,
    PerTaskHeads,
    Source,
    Term,
    all_samples,
    new_samples,
)

FEATURE_BATCH = 256


@dataclass(frozen=True)
class Step:
    """All that is random in one step."""

    stored: Samples
    """The new samples, without augmentation."""
    batches: dict[Source, Batch]
    """By source. The first one starts with the new samples."""
    together: Batch | None
    """All of them as one, where a term's source is `all_samples`."""
    constraints: Sequence[Batch] = ()
    """Batches that only `adjust_gradients` reads."""


class Loss(NamedTuple):
    total: Tensor
    logits: Tensor
    """Of the new samples."""


@dataclass(frozen=True)
class Setting:
    """What a method is given besides its options."""

    network: Network
    transform: Transform
    memory: Memory
    generator: torch.Generator
    task_sizes: tuple[int, ...]
    """New classes by task: known in advance only to refuse a run early, or to define a method."""
    tasks: int
    own_heads: bool


class Plugin:
    """Adds terms to any strategy, and may take over its predictions."""

    def __init__(self, strategy: "Strategy", options: Any) -> None:
        self.strategy = strategy
        self.options = options

    def parameters(self) -> list[Tensor]:
        """Its own, for the optimizer to train beside the model's."""
        return []

    def terms(self) -> list[Term]:
        return []

    def begin_task(self, task: Task) -> None:
        pass

    def end_task(self, task: Task) -> None:
        pass

    def vertices(self) -> Tensor | None:
        """Unit vectors to classify by, in place of the strategy's own way."""
        return None

    def predict(self, outputs: Outputs, allowed: Sequence[range]) -> list[Tensor] | None:
        """As `Strategy.predict`, or None to leave it to the strategy."""
        vertices = self.vertices()
        return None if vertices is None else nearest_within(outputs.features, vertices, allowed)

    def etf(self) -> Tensor | None:
        """The vertices that training pulls the features to."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Strategy:
    def __init__(self, setting: Setting, options: Any) -> None:
        self.setting = setting
        self.options = options
        self.network = setting.network
        self.model = setting.network.model
        self.transform = setting.transform
        self.memory = setting.memory
        self.label_loss = NegativeEntropy()
        """The cross-entropy, under one softmax or one for each task."""
        if setting.own_heads:
            self.label_loss = PerTaskHeads(setting.task_sizes, setting.network.example.device)
        self.plugins: list[Plugin] = []
        self.classes = range(0)
        """The current task's."""
        self.past_classes = 0
        """How many classes the earlier tasks had."""
        self.tasks_done = 0
        self.distills = False
        """Whether the network as the last task left it is kept, as `teacher`."""
        self.teacher: Network | None = None
        # One pass over all batches is quicker, but it would change BatchNorm's statistics.
        self._joins_passes = not any(hasattr(m, "running_mean") for m in self.model.modules())

    def parameters(self) -> list[Tensor]:
        added = (param for plugin in self.plugins for param in plugin.parameters())
        return [*self.model.parameters(), *added]

    def main_term(self) -> Term:
        """The term on the new samples."""
        return OutputTerm(self.label_loss, new_samples)

    def terms(self) -> list[Term]:
        """What the method adds to it in the current task."""
        return []

    @functools.cached_property
    def objective(self) -> list[Term]:
        added = (term for plugin in self.plugins for term in plugin.terms())
        return [self.main_term(), *self.terms(), *added]

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.classes = task.classes
        for plugin in self.plugins:
            plugin.begin_task(task)
        vars(self).pop("objective", None)

    def training_samples(self, task: Task) -> Samples:
        return task.train

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        pass

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        new = Batch(self.transform.augmented(inputs), labels, labels)
        sources = dict.fromkeys(term.source for term in self.objective)
        drawn = [source for source in sources if source is not all_samples] or [new_samples]
        batches = {source: batch for source in drawn if (batch := source(new)) is not None}
        together = None
        if all_samples in sources:
            together = Batch.joined(list(batches.values()))
            if self.teacher is not None:
                together = together._replace(teacher=self.teacher(together.inputs))
        return Step(Samples(inputs, labels), batches, together)

    def forward(self, batch: Batch) -> Outputs:
        return self.network(batch.inputs)

    def loss(self, step: Step) -> Loss:
        """Changes nothing of the strategy, so it may be called again at other weights."""
        inputs = [batch.inputs for batch in step.batches.values()]
        if self._joins_passes and len(inputs) > 1:
            outputs = self.network(torch.cat(inputs)).split([len(part) for part in inputs])
        else:
            outputs = [self.forward(batch) for batch in step.batches.values()]
        views = dict(
            zip(step.batches, zip(step.batches.values(), outputs, strict=True), strict=True)
        )
        if step.together is not None:
            views[all_samples] = step.together, Outputs(*map(torch.cat, zip(*outputs, strict=True)))
        first, *others = (
            term(*views[term.source]) for term in self.objective if term.source in views
        )
        return Loss(sum(others, first), outputs[0].logits[: len(step.stored)])

    def adjust_gradients(self, step: Step) -> Tensor | None:
        """After each backward pass, and as repeatable. Returns what it added to the loss."""
        return None

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        """The loss whose forgetting --analyze explains."""
        return self.label_loss.loss(labels, outputs.logits)

    def record(self, step: Step, logits: Tensor) -> None:
        """`logits` are the new samples', from before the step changed the weights."""

    def end_task(self, task: Task) -> None:
        for plugin in self.plugins:
            plugin.end_task(task)
        self.tasks_done, self.past_classes = self.tasks_done + 1, task.classes.stop
        if self.distills:
            self.teacher = self.network.frozen_copy()
        vars(self).pop("objective", None)

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        """In eval mode, without augmentation."""
        self.model.eval()
        for inputs in samples.inputs.split(batch_size):
            yield self.network(self.transform.plain(inputs))

    @torch.no_grad()
    def features(self, samples: Samples) -> Tensor:
        return torch.cat([outputs.features for outputs in self.outputs(samples, FEATURE_BATCH)])

    def vertices(self) -> Tensor | None:
        """Unit vectors, one a class, where the method classifies by the nearest one."""
        return None

    def etf(self) -> Tensor | None:
        """The vertices that training pulls the features to, if there are any."""
        return next((etf for plugin in self.plugins if (etf := plugin.etf()) is not None), None)

    def predict(self, outputs: Outputs, allowed: Sequence[range]) -> list[Tensor]:
        """For each range of classes, each sample's best class within it."""
        for plugin in self.plugins:
            if (predictions := plugin.predict(outputs, allowed)) is not None:
                return predictions
        if (vertices := self.vertices()) is not None:
            return nearest_within(outputs.features, vertices, allowed)
        return best_within(outputs.logits, allowed)

    def coverage(self) -> dict[str, str]:
        """For a method that measures curvature, the kind that each parameter has."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """The method's own state, the model's aside."""
        return {
            "classes": (self.classes.start, self.classes.stop),
            "done": (self.tasks_done, self.past_classes),
            "memory": self.memory.state_dict(),
            "crops": self.transform.generator.get_state(),
            "generator": self.setting.generator.get_state(),
            "teacher": None if self.teacher is None else self.teacher.model.state_dict(),
            "plugins": [plugin.state_dict() for plugin in self.plugins],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.classes = range(*state["classes"])
        self.tasks_done, self.past_classes = state["done"]
        self.memory.load_state_dict(state["memory"])
        self.transform.generator.set_state(state["crops"])
        self.setting.generator.set_state(state["generator"])
        self.teacher = None
        if state["teacher"] is not None:
            self.teacher = self.network.frozen_copy()
            # Assigned, because the teacher's head may be narrower than the model's.
            self.teacher.model.load_state_dict(state["teacher"], assign=True)
        for plugin, stored in zip(self.plugins, state["plugins"], strict=True):
            plugin.load_state_dict(stored)
        vars(self).pop("objective", None)


def best_within(scores: Tensor, allowed: Sequence[range]) -> list[Tensor]:
    return [scores[:, some.start : some.stop].argmax(1) + some.start for some in allowed]


def nearest_within(features: Tensor, vertices: Tensor, allowed: Sequence[range]) -> list[Tensor]:
    return [
        ck.etf_classify(features, vertices[some.start : some.stop]) + some.start for some in allowed
    ]
