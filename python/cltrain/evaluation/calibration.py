"""Fitting a finished run's probabilities and confidence to the samples that it is scored on.

Neither changes any prediction, so the reported accuracy owes nothing to this fit.
"""

from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.methods.shared.means import class_sums
from cltrain.models.network import Outputs
from cltrain.strategy.base import Strategy, scores_of

# So many samples are enough for the fit, and so many of a class for its centre.
_MOST_SCORED, _MOST_SCORES, _OF_A_CLASS = 4000, 1 << 22, 40
_MOST_KEPT = 1000


class Calibration(TypedDict):
    """What a checkpoint holds of the fit."""

    scale: float
    """The factor on the method's scores."""
    familiarity: NotRequired[dict[str, Tensor]]
    """The state of a `ck.nn.Familiarity`. A model without features has none."""
    scored: NotRequired[tuple[Tensor, Tensor]]
    """If the features are frozen, those that were fitted to, with their labels. They serve again
    when the run goes on without their data."""


class Scored:
    """Evenly spaced samples of a run's last scoring, so that the fit needs no pass of its own."""

    def __init__(self, strategy: Strategy, tasks: Sequence[Task]) -> None:
        most = min(_MOST_SCORED, _MOST_SCORES // strategy.past_classes)
        self.strategy, self.step = strategy, sum(len(task.test) for task in tasks) // most + 1
        self.parts: list[tuple[Tensor, Tensor, Tensor]] = []
        """Scores, features and labels."""
        self._seen = 0

    def add(self, outputs: Outputs, labels: Tensor) -> None:
        rows = slice(-self._seen % self.step, None, self.step)
        self._seen += len(labels)
        if len(labels[rows]):
            kept = Outputs(outputs.logits[rows].clone(), outputs.features[rows].clone())
            self.parts.append((scores_of(self.strategy, kept), kept.features, labels[rows]))


@torch.no_grad()
def fit(
    scored: Scored, tasks: Sequence[Task], batch_size: int, earlier: Calibration | None
) -> Calibration:
    """`earlier` is that of the run which this one continues."""
    strategy, parts = scored.strategy, list(scored.parts)
    if not tasks[-1].has_whole_past and earlier and "scored" in earlier:
        features, labels = (column.to(strategy.device) for column in earlier["scored"])
        rescored = map(strategy.network.from_features, features.split(batch_size))
        parts.append(
            (torch.cat([scores_of(strategy, part) for part in rescored]), features, labels)
        )
    scores, features, labels = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
    found = Calibration(scale=ck.nn.calibrating_scale(scores, labels))
    if isinstance(strategy, FrozenFeatures) and strategy.network.ends_in_head:
        kept = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:_MOST_KEPT]
        found["scored"] = features[kept], labels[kept]
    known = features[scores.argmax(1) == labels]
    if features.shape[1] and len(known) > 1:
        centres = _centres(strategy, tasks, batch_size, features.shape[1], earlier)
        found["familiarity"] = state = dict(ck.nn.Familiarity(centres).fit(known).state_dict())
        if not tasks[-1].has_whole_past and earlier and "familiarity" in earlier:
            unscored = 1 - len(labels.unique()) / strategy.past_classes
            state["usual"] = _mixed(state["usual"], earlier["familiarity"]["usual"], unscored)
    return found


def _mixed(first: Tensor, second: Tensor, share: float) -> Tensor:
    """The mean and the standard deviation of a mixture that has this share of the second."""
    between = share * (1 - share) * (first[0] - second[0]) ** 2
    variance = (first[1] ** 2).lerp(second[1] ** 2, share) + between
    return torch.stack([first[0].lerp(second[0], share), variance.sqrt()])


def _centres(
    strategy: Strategy,
    tasks: Sequence[Task],
    batch_size: int,
    width: int,
    earlier: Calibration | None,
) -> Tensor:
    """A class whose data is gone takes its samples in the memory, or else keeps its centre."""
    classes = strategy.past_classes

    def sums_of(samples: Samples, step: int) -> Tensor:
        sums = torch.zeros(classes, width)
        for outputs, labels in _some_outputs(strategy, samples, step, batch_size):
            sums += class_sums(outputs.features.float().cpu(), labels.cpu(), classes)
        return sums

    centres = torch.zeros(classes, width)
    for task in tasks:
        counts = task.stored.labels.unique(return_counts=True)[1]
        centres += sums_of(task.train, max(1, int(counts.min()) // _OF_A_CLASS))
    if not tasks[-1].has_whole_past and len(strategy.memory):
        centres = _filled(centres, sums_of(strategy.memory.samples(), 1))
    if earlier and "familiarity" in earlier:
        before = earlier["familiarity"]["centres"]
        if before.shape[1] == width:
            centres = _filled(centres, F.pad(before, (0, 0, 0, classes - len(before))))
    return centres


def _filled(centres: Tensor, others: Tensor) -> Tensor:
    return torch.where(centres.any(1, keepdim=True), centres, others)


def _some_outputs(
    strategy: Strategy, samples: Samples, step: int, batch_size: int
) -> Iterator[tuple[Outputs, Tensor]]:
    """The outputs and labels of every `step`th sample. None passes a frozen network again."""
    if not (isinstance(strategy, FrozenFeatures) and strategy.has_passed(samples)) and step > 1:
        samples, step = samples[::step], 1
    start = 0
    for outputs in strategy.outputs(samples, batch_size):
        rows, stop = slice(-start % step, None, step), start + len(outputs.logits)
        if len(labels := samples.labels[start:stop][rows]):
            yield Outputs(outputs.logits[rows], outputs.features[rows]), labels
        start = stop
