"""Methods that train the network on the first task at most."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.models.network import Outputs
from cltrain.strategy.base import FEATURE_BATCH, Strategy, StrategyContext, declares_with, overrides
from cltrain.strategy.cache import Cache
from cltrain.strategy.step import Step


class FrozenFeatures(Strategy):
    """Learns a classifier on features that no longer change."""

    @dataclass(frozen=True)
    class Options:
        train_first: bool = True
        """Train on the first task before freezing. Off by default for a pretrained model."""

    accepts = ()
    has_class_state = True

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self._known = Cache[Outputs](Outputs.joined)

    def trains_first(self) -> bool:
        """Whether the network learns the first task before it is frozen."""
        return self.options.train_first

    def forget(self) -> None:
        """Drops all that it has gathered from samples, and keeps the network.

        Only a class that defines this itself can go on after its data has been corrected.
        """
        raise NotImplementedError

    def has_passed(self, samples: Samples) -> bool:
        """Whether `outputs` has these samples' features at hand."""
        return samples in self._known

    def training_samples(self, task: Task) -> Samples:
        trains = self.trains_first()
        adds = any(part.terms() for part in (self, *self.plugins))
        # A class that also decides whether to train knows when its term is used.
        has_term = overrides(self, "main_term") and not declares_with(
            self, "main_term", "trains_first"
        )
        if adds or (has_term and not trains):
            raise InputError(
                f"{type(self).__name__} freezes the network, so it cannot honour a term of the "
                "loss, on new samples or on replayed ones"
            )
        return task.train if trains and task.index == self.tasks_done == 0 else task.train[:0]

    def prepare(self, step: Step) -> Step:
        self._known.clear()  # the step changes the network
        return step

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        """The samples go through the network once, however often they are scored."""
        passed, size = super().outputs, min(batch_size, FEATURE_BATCH)
        # With many classes the logits are far larger than the features, and cheap to make again.
        by_head = self.network.ends_in_head and not overrides(self, "forward")

        def computed(new: Samples) -> Outputs:
            if not by_head:
                return Outputs.joined(list(passed(new, size)))
            features = self._frozen_features(new, size)
            return Outputs(features[:, :0], features)

        parts = self._known.get(samples, computed).split(batch_size)
        return (self.network.from_features(part.features) if by_head else part for part in parts)


@torch.no_grad()
def with_queries(strategy: Strategy, step: Step, compute: Callable[[Tensor], Tensor]) -> Step:
    """The step with a frozen network's features in each batch. It computes only unknown ones."""
    queries, inputs = step.stored.queries, step.inputs
    if queries is not None:  # those of the new samples are known, and replayed ones may follow
        queries = queries[strategy.ranks.share] if step.is_shared else queries
        inputs = inputs[len(queries) :]
    if len(inputs):
        with strategy.network.autocast():
            others = compute(inputs).float()
        queries = others if queries is None else torch.cat([queries, others])
    assert queries is not None
    return step.with_each_batch(queries=queries.split(step.sizes()))
