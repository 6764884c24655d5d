"""Keeping what a frozen network made of some samples, so that it sees each sample once."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from cltrain.data.samples import Samples

T = TypeVar("T")


class Pooled(Samples):
    """Several sets of samples as one. A `Cache` finds their values under each set."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        joined = Samples.joined(parts)
        super().__init__(joined.inputs, joined.labels)
        self.parts = parts


class Cache(Generic[T]):
    """A value for each `Samples` object, which is kept for as long as that object lives."""

    def __init__(self, join: Callable[[list[T]], T]) -> None:
        self._join = join
        self._known = weakref.WeakKeyDictionary[Samples, T]()

    def __contains__(self, samples: Samples) -> bool:
        return samples in self._known

    def get(self, samples: Samples, compute: Callable[[Samples], T]) -> T:
        """The known value, or else a computed one."""
        if samples not in self._known:
            if isinstance(samples, Pooled):
                self._known[samples] = self._join([self.get(p, compute) for p in samples.parts])
            else:
                self._known[samples] = compute(samples)
        return self._known[samples]

    def clear(self) -> None:
        """Forgets all values, because the network has changed."""
        self._known.clear()
