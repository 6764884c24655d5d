"""What every method shares. A step is `draw`, then `loss` once or more, then `record`."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from clkernels.objective import NegativeEntropy
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.data.transform import Transform
from cltrain.distributed import Ranks
from cltrain.models.network import Network, Outputs
from cltrain.strategy.memory import Memory
from cltrain.strategy.step import Loss, Step, assembled
from cltrain.strategy.terms import (
    Batch,
    OutputTerm,
    PerTaskHeads,
    Pick,
    Source,
    Term,
    all_samples,
    new_samples,
)

FEATURE_BATCH = 256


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
    ranks: Ranks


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
    stores = False
    """Whether each step adds its samples to the memory."""
    waits_for_device: str | None = None
    """Why a step does, so that it cannot be captured."""

    def __init__(self, setting: Setting, options: Any) -> None:
        self.setting = setting
        self.options = options
        self.network = setting.network
        self.model = setting.network.model
        self.transform = setting.transform
        self.memory = setting.memory
        self.ranks = setting.ranks
        self.device = setting.network.example.device
        self.label_loss = self._cross_entropy()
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

    def _cross_entropy(self) -> NegativeEntropy:
        """Under one softmax, or one for each task."""
        setting = self.setting
        return (
            PerTaskHeads(setting.task_sizes, self.device)
            if setting.own_heads
            else NegativeEntropy()
        )

    def make_room(
        self, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
    ) -> None:
        """For more tasks than it was built for, once those are learned."""
        self.setting = dataclasses.replace(self.setting, task_sizes=sizes, tasks=tasks)
        self.label_loss = self._cross_entropy()
        self.memory.widen_logits(self.network.grow(self.outputs_needed(), optimizer))

    def outputs_needed(self) -> int:
        return sum(self.setting.task_sizes)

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

    def phase(self) -> Hashable:
        """Changes whenever a step of the same task would launch other kernels."""
        return self.stores and self.memory.buffer.available(self.memory.replay_size)

    def generators(self) -> list[torch.Generator]:
        """Those of its own that a step draws from."""
        return [self.transform.generator]

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        new = Pick(inputs, None, labels, labels)
        sources = dict.fromkeys([term.source for term in self.objective])
        drawn = [source for source in sources if source is not all_samples] or [new_samples]
        picks: dict[Source, list[Pick]] = {s: own for s in drawn if (own := s(new))}
        batches, shown = assembled(picks, self.transform, self.ranks)
        together = None
        if all_samples in sources:
            joined = torch.cat([batch.labels for batch in batches.values()])
            teacher = None if self.teacher is None else self.teacher.in_step(shown)
            together = Batch(shown, joined, joined, teacher)
        return Step(Samples(inputs, labels), batches, shown, together)

    def forward(self, batch: Batch) -> Outputs:
        return self.network.in_step(batch.inputs)

    def loss(self, step: Step) -> Loss:
        """Changes nothing of the strategy, so it may be called again at other weights."""
        batches = list(step.batches.values())
        if self._joins_passes and len(batches) > 1:
            outputs = self.network.in_step(step.inputs).split([b.labels.shape[0] for b in batches])
        else:
            outputs = list(map(self.forward, batches))
        views = dict(zip(step.batches, zip(batches, outputs, strict=True), strict=True))
        if step.together is not None:
            views[all_samples] = step.together, Outputs.joined(outputs)
        terms = [term for term in self.objective if term.source in views]
        values = [term(*views[term.source]) for term in terms]
        new = len(step.stored)
        if step.is_shared:
            values = [self._share(step, t.source) * v for t, v in zip(terms, values, strict=True)]
            new = len(range(new)[self.ranks.own])
        logits = outputs[0].logits
        return Loss(sum(values[1:], values[0]), logits if logits.shape[0] == new else logits[:new])

    def _share(self, step: Step, source: Source) -> float:
        """Weighs this rank's mean, so that the ranks' average is the mean over all samples."""
        batches = step.batches.values() if source is all_samples else [step.batches[source]]
        own, whole = (
            sum(sizes) for sizes in zip(*((len(b.labels), b.whole) for b in batches), strict=True)
        )
        return own * self.ranks.count / whole

    def new_samples_loss(self, step: Step, logits: Tensor) -> Tensor:
        """Their cross-entropy alone."""
        labels = step.stored.labels
        if not step.is_shared:
            return self.label_loss.loss(labels, logits)
        return self.ranks.weight(len(labels)) * self.label_loss.loss(labels[self.ranks.own], logits)

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> Tensor | None:
        """After each backward pass of `scale` times the loss. Returns what it added to the loss."""
        return None

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        """The loss whose forgetting --analyze explains."""
        return self.label_loss.loss(labels, outputs.logits)

    def record(self, step: Step, logits: Tensor) -> None:
        """`logits` are those of `Loss`, from before the step changed the weights."""

    def store_with_logits(self, step: Step, logits: Tensor) -> None:
        """Every rank stores the whole batch, so that all memories stay the same."""
        if step.is_shared:
            logits = self.ranks.whole(logits, len(step.stored))
        self.memory.add(step.stored.inputs, step.stored.labels, logits=logits)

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
        count, shared = len(samples), self.ranks.can_share(len(samples))
        batches = (samples[self.ranks.own] if shared else samples).batches(batch_size)
        parts = (self.network(self.transform.plain(x), *queries) for x, _, *queries in batches)
        if shared:
            whole = (self.ranks.whole(own, count) for own in Outputs.joined(list(parts)))
            yield from Outputs(*whole).split(batch_size)
        else:
            yield from parts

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
            "transform": self.transform.state_dict(),
            "generator": self.setting.generator.get_state(),
            "teacher": None if self.teacher is None else self.teacher.model.state_dict(),
            "plugins": [plugin.state_dict() for plugin in self.plugins],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.classes = range(*state["classes"])
        self.tasks_done, self.past_classes = state["done"]
        self.memory.load_state_dict(state["memory"])
        self.transform.load_state_dict(state["transform"])
        self.setting.generator.set_state(state["generator"].cpu())
        self.teacher = None
        if state["teacher"] is not None:
            self.teacher = self.network.frozen_copy()
            self.teacher.load(state["teacher"])
        for plugin, stored in zip(self.plugins, state["plugins"], strict=True):
            plugin.load_state_dict(stored)
        vars(self).pop("objective", None)


def best_within(scores: Tensor, allowed: Sequence[range]) -> list[Tensor]:
    return [scores[:, some.start : some.stop].argmax(1) + some.start for some in allowed]


def nearest_within(features: Tensor, vertices: Tensor, allowed: Sequence[range]) -> list[Tensor]:
    return [
        ck.etf_classify(features, vertices[some.start : some.stop]) + some.start for some in allowed
    ]
