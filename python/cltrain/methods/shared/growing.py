"""Methods that keep frozen copies of what they have trained, and read the features of them all."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.methods.shared import heads
from cltrain.methods.shared.exemplars import HerdingStrategy
from cltrain.methods.shared.frozen import with_queries
from cltrain.models.network import Outputs
from cltrain.strategy.base import FEATURE_BATCH, Strategy, StrategyContext
from cltrain.strategy.cache import Cache
from cltrain.strategy.step import Step
from cltrain.strategy.terms import Batch


class KeepsFrozenCopies(Strategy):
    """Holds copies in `frozen`. Each sees a stored sample once, however often that is scored.

    They are copies of the network, unless a subclass overrides `frozen_copy` and `pass_frozen`.
    """

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.frozen: list[Any] = []
        self._known = weakref.WeakKeyDictionary[Any, Cache[Tensor]]()

    def frozen_copy(self) -> Any:
        """A copy of what trains now, to append to `frozen`."""
        return self.network.frozen_copy()

    def pass_frozen(self, inputs: Tensor, copies: Sequence[Any]) -> list[Tensor]:
        """The features that each of these copies makes of the inputs."""
        return [network(inputs).features for network in copies]

    @torch.no_grad()
    def frozen_features(self, batch: Batch) -> Tensor:
        """The features of all copies, side by side. There must be a copy."""
        if batch.queries is None:
            return torch.cat(self.pass_frozen(batch.inputs, self.frozen), 1)
        # A teacher is given the same batch, and may have fewer copies.
        return batch.queries[:, : len(self.frozen) * self.network.feature_width()]

    @torch.no_grad()
    def with_frozen_features(self, samples: Samples, batch_size: int = FEATURE_BATCH) -> Samples:
        """The samples with those features as their queries."""
        if not (self.frozen and len(samples)) or samples.queries is not None:
            return samples
        caches = {copy: self._known.setdefault(copy, Cache(torch.cat)) for copy in self.frozen}

        def computed(new: Samples) -> Tensor:
            """For the first copy that lacks them. Later ones go along, as they may share work."""
            lacking = [copy for copy, cache in caches.items() if new not in cache]
            batches = (self.transform.plain(x) for x, *_ in new.batches(batch_size))
            parts = (self.pass_frozen(inputs, lacking) for inputs in batches)
            first, *later = map(torch.cat, zip(*parts, strict=True))
            for copy in lacking[1:]:
                caches[copy].get(new, lambda _: later.pop(0))
            return first

        columns = [cache.get(samples, computed) for cache in caches.values()]
        return samples.annotated(samples.labels, torch.cat(columns, 1))

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        annotated = self.with_frozen_features(samples, min(batch_size, FEATURE_BATCH))
        return super().outputs(annotated, batch_size)

    def state_dict(self) -> dict[str, Any]:
        return {"copies": len(self.frozen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The engine then gives each copy its weights."""
        self._known.clear()
        del self.frozen[state["copies"] :]
        self.frozen += [self.frozen_copy() for _ in range(len(self.frozen), state["copies"])]


class JoinsBackbones(KeepsFrozenCopies, HerdingStrategy):
    """Each later task freezes a copy of the network, which itself trains on.

    `head` reads the features of the copies and then the network's. The network's own head is drawn
    anew, and is the auxiliary one. Training is on the task and a herded memory.
    """

    head: nn.Linear
    accepts: ClassVar[Sequence[str]] = ("cpr",)
    has_softmax = False  # Its softmax must span the tasks.
    joins_batches = True

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        self.network.feature_width()
        self._pool: Samples | None = None
        """One object for the whole task, so that its stages and the herding share its features."""

    def is_joined(self) -> bool:
        """Whether the logits come from `head`, and not from the network alone."""
        return bool(self.frozen)

    @torch.no_grad()
    def build_for_task(self) -> None:
        if not self.tasks_done:
            return
        old, past = self.head if self.frozen else self.network.linear_head(), self.past_classes
        self.frozen.append(self.frozen_copy())
        width = (len(self.frozen) + 1) * self.network.feature_width()
        self.head = nn.Linear(width, self.seen_classes, device=self.device)
        heads.draw(self.head, range(self.seen_classes), self.context.generator)
        self.head.weight[:past, : old.in_features] = old.weight[:past]
        if old.bias is not None:
            self.head.bias[:past] = old.bias[:past]

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.clear()  # The momentum is that of the backbone that has just been frozen.
        if self.frozen:
            heads.draw(self.network.linear_head(), range(self.seen_classes), self.context.generator)

    def task_and_memory(self, task: Task) -> Samples:
        if self._pool is None:
            self._pool = super().task_and_memory(task)
        return self._pool if self.transform.augments else self.with_frozen_features(self._pool)

    def end_task(self, task: Task) -> None:
        super().end_task(task)
        self._pool = None

    def prepare(self, step: Step) -> Step:
        if not self.frozen:
            return step
        return with_queries(self, step, lambda x: self.frozen_features(Batch.unlabelled(x)))

    def forward(self, batch: Batch) -> Outputs:
        logits, features = self.network(batch.inputs)
        if not self.is_joined():
            return Outputs(logits[:, : self.seen_classes], features)
        features = torch.cat([self.frozen_features(batch), features], 1)
        return Outputs(self.head(features), features)

    def auxiliary_logits(self, outputs: Outputs) -> Tensor:
        """Those of the network's own head, for the classes so far."""
        newest = outputs.features[:, -self.network.feature_width() :]
        return self.network.from_features(newest).logits[:, : self.seen_classes]
