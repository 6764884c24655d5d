"""The small run that every check is made on, and finding which attributes of a method changed."""

import collections
import dataclasses
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cltrain import runner
from cltrain.data.augment import Transform
from cltrain.data.samples import Samples
from cltrain.errors import NearChance
from cltrain.options.settings import with_preset
from cltrain.strategy.base import Plugin, Strategy, StrategyContext
from cltrain.strategy.cache import Cache
from cltrain.strategy.memory import Memory
from cltrain.strategy.resolving import resolve
from cltrain.training.trainer import Trainer

# Three tasks, so that one has both a past and a future, of ten steps or more in two epochs.
_SMALL = {
    "tasks": 3,
    "train_per_class": 14,
    "test_per_class": 6,
    "epochs": 2,
    "batch_size": 8,
    "buffer_size": 30,
    "cache": False,
}
LIBRARIES = "torch", "clkernels", "cltrain", "contextlib"
"""The packages whose lines a message does not blame."""
_SMALL_VIT = {"model": "test_vit", "weights": "random", "image_size": 32}


@dataclasses.dataclass(frozen=True)
class Trial:
    """A method with the options of a run that takes a second or two on the CPU."""

    options: Mapping[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Trial":
        """The options that were given win over the small sizes."""
        options = {"method": "finetune"} | with_preset(given) | {"device": "cpu"}
        needs_vit = resolve(options).strategy.own_head and "model" not in options
        return cls(options | _SMALL | (_SMALL_VIT if needs_vit else {}) | dict(given))

    def changed(self, **options: Any) -> "Trial":
        """The same trial with other options."""
        return Trial(dict(self.options) | options)

    def run(
        self,
        on_start: Callable[[Trainer], None] = lambda _: None,
        out: Path | None = None,
    ) -> Trainer:
        """Trains, or goes on from a checkpoint in `out`. `on_start` may plant probes in the run."""
        started = []

        def begin(experiment: Trainer) -> None:
            started.append(experiment)
            on_start(experiment)

        request = runner.Request(self.options, out, resume=out is not None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NearChance)
            runner.execute(request, progress=False, on_start=begin)
        return started[0]


_DEEPEST = 6
# The engine's flag, and what built-in parents work out again from their state.
_NOT_STATE = "training", "_last_features", "_implicit", "_gradients", "_before"
_KEPT_BY_ENGINE = Strategy, Plugin, StrategyContext, Memory, Transform, Cache, Samples

Snapshot = dict[str, Hashable]


def snapshot(strategy: Strategy, *, tensors: bool = True) -> Snapshot:
    """A fingerprint of each attribute of the method and its plug-ins, by the attribute's name.

    Without `tensors` it leaves out the values that a replayed CUDA graph would still update.
    """
    return {
        f"{type(part).__name__}.{name}": tuple(_fingerprint(value, tensors, _DEEPEST))
        for part in (strategy, *strategy.plugins)
        for name, value in vars(part).items()
        if value is not strategy.model and name not in _NOT_STATE
    }


def changed(before: Snapshot, after: Snapshot) -> list[str]:
    """The names of the attributes that differ."""
    return sorted(name for name in before | after if before.get(name) != after.get(name))


def _fingerprint(value: Any, tensors: bool, depth: int) -> Iterator[Hashable]:
    parts: Any = ()
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().flatten().contiguous()
        yield value.shape, tensors and hash(dense.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, torch.Generator):
        parts = [value.get_state()]
    elif isinstance(value, np.ndarray):
        yield value.shape, hash(value.tobytes())
    elif isinstance(value, np.random.Generator):
        parts = [value.bit_generator.state]
    elif isinstance(value, random.Random):
        yield hash(value.getstate())
    elif value is None or isinstance(value, int | float | str | range | np.generic):
        yield repr(value)
    elif isinstance(value, nn.Module):
        parts = [*value.parameters(), *value.buffers()]
    elif isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, set | frozenset):
        yield tuple(sorted(map(repr, value)))
    elif isinstance(value, list | tuple | collections.deque):
        parts = value
    elif not (callable(value) or isinstance(value, _KEPT_BY_ENGINE)):
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        yield tuple(_fingerprint(part, tensors, depth - 1))
