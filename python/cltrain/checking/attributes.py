"""Finding which attributes of a method have changed, to name them to its author."""

import collections
import random
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cltrain.strategy.base import Strategy
from cltrain.strategy.component import is_built_in

_DEEPEST = 6

Snapshot = dict[str, Hashable]


def snapshot(strategy: Strategy, *, tensors: bool = True) -> Snapshot:
    """A fingerprint of each attribute of the method and its plug-ins, by the attribute's name.

    Without `tensors` it leaves out the values that a replayed CUDA graph would still update.
    """
    return {
        f"{type(part).__name__}.{name}": tuple(_fingerprint(value, tensors, _DEEPEST))
        for part in (strategy, *strategy.plugins)
        if not is_built_in(type(part))
        for name, value in vars(part).items()
        # A built-in parent's private attributes are caches.
        if value is not strategy.model and name not in ("_known", "_last_features", "_queries")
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
    elif not callable(value) and not is_built_in(type(value)):  # the engine stores its own parts
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        yield tuple(_fingerprint(part, tensors, depth - 1))
