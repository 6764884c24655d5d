"""Scoring a model whose backbone is frozen, without passing a sample through it twice."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from cltrain.strategy.base import Strategy
from cltrain.strategy.cache import Cache
from cltrain.strategy.component import overridden_outside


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
        frozen = network.trains_head_only() and not overridden_outside(strategy, "forward")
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
