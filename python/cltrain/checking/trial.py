"""The small run that every check is made on, and what a check returns."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cltrain import runner
from cltrain.config.settings import with_preset
from cltrain.engine.experiment import Experiment
from cltrain.engine.watch import Watch
from cltrain.errors import NearChance
from cltrain.strategy.resolving import resolve

# Three tasks, so that one has both a past and a future, of ten steps or more in two epochs.
_SMALL = {
    "tasks": 3,
    "train_per_class": 14,
    "test_per_class": 6,
    "epochs": 2,
    "batch_size": 8,
    "buffer_size": 30,
}
_SMALL_VIT = {"model": "test_vit", "weights": "random", "image_size": 32}


class Finding(NamedTuple):
    """The answer to one question about a method."""

    question: str
    fault: str | None
    """What is wrong and how to mend it, or None if the answer is yes."""
    fails: bool = True
    """Whether a fault makes the method's results wrong, and not only slower."""
    advice: str = ""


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
        on_start: Callable[[Experiment], None] = lambda _: None,
        out: Path | None = None,
        watching: type[Watch] = Watch,
    ) -> Experiment:
        """Trains, or goes on from a checkpoint in `out`. `on_start` may plant probes in the run."""
        started = []

        def watch(experiment: Experiment, *others: Any) -> Watch:
            started.append(experiment)
            on_start(experiment)
            return watching(experiment, *others)

        request = runner.Request(self.options, out, resume=out is not None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NearChance)
            runner.execute(request, progress=False, watching=watch)
        return started[0]
