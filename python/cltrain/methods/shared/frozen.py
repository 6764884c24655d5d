"""Methods that train the network on the first task at most."""

import weakref
from collections.abc import Iterator

from cltrain.config.options import FrozenOptions
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.models.network import Outputs
from cltrain.strategy.base import FEATURE_BATCH, Setting, Strategy


class FrozenFeatures(Strategy):
    options: FrozenOptions

    def __init__(self, setting: Setting, options: FrozenOptions) -> None:
        super().__init__(setting, options)
        self._known = weakref.WeakKeyDictionary[Samples, Outputs]()

    def training_samples(self, task: Task) -> Samples:
        return task.train if task.index == 0 and self.options.train_first else task.train[:0]

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        """A task is scored after each later one too, but goes through the network once."""
        if samples not in self._known:
            parts = super().outputs(samples, min(batch_size, FEATURE_BATCH))
            self._known[samples] = Outputs.joined(list(parts))
        yield from self._known[samples].split(batch_size)
