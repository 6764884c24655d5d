"""A frozen backbone: each sample becomes its features once, in training and in scoring."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cltrain.data.augment import Transform
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.features.passes import Passes
from cltrain.models.network import Network
from cltrain.options.run import Config
from cltrain.strategy.base import FEATURE_BATCH, Strategy, overrides
from cltrain.strategy.cache import Cache


class Encoder:
    """A frozen model with its transform. The method sees its features as samples, and its head."""

    def __init__(self, network: Network, transform: Transform, passes: Passes) -> None:
        self.network, self.transform, self.passes = network, transform, passes

    def head_alone(self, config: Config, seed: int) -> tuple[Network, Transform]:
        """The network and the transform that the method works with."""
        assert self.network.head is not None
        example = self.network.head.weight.new_zeros(2, self.network.feature_width())
        plain = Config(precision=config.precision, augment=False, standardize=False)
        return Network(self.network.head, example, self.network.dtype), Transform(
            example, plain, seed
        )

    def encoded(self, samples: Samples) -> Samples:
        """The samples with their features as their inputs."""
        features = self.passes.features(self.network, self.transform, samples, FEATURE_BATCH)
        return Samples(features, samples.labels)

    def flops_of(self, samples: Samples) -> int:
        """What encoding so many samples takes."""
        return len(samples) * self.passes.flops_of_a_sample(self.network, self.transform)

    def encoded_tasks(self, tasks: list[Task]) -> list[Task]:
        """The tasks with encoded samples."""
        encoded, previous = [], None
        for task in tasks:
            train, test = self.encoded(task.train), self.encoded(task.test)
            previous = dataclasses.replace(
                task, stored=train, test=test, change=None, previous=previous
            )
            encoded.append(previous)
        return encoded

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.network.model.state_dict(), "transform": self.transform.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load(state["model"])
        self.transform.load_state_dict(state["transform"])


class FrozenScoring:
    """Keeps the test samples' features for as long as only the model's head changes."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.cache = strategy, Cache[Tensor](torch.cat)
        self.probe: Tensor | None = None
        """The example's features when the cache was last used."""

    @contextlib.contextmanager
    def using_known_features(self) -> Iterator[None]:
        """Within the block, the method's `outputs` apply only the head, where that is exact."""
        strategy, network = self.strategy, self.strategy.network
        frozen = network.trains_head_only() and not overrides(strategy, "forward")
        # BatchNorm's statistics move without any gradient, which the probe shows.
        probe = network.example_features() if frozen else None
        if probe is None or self.probe is None or not torch.equal(probe, self.probe):
            self.cache.clear()
        self.probe = probe
        strategy.context.frozen_features = self.cache if frozen else None
        try:
            yield
        finally:
            strategy.context.frozen_features = None
