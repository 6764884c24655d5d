"""Fitting a run's probabilities and confidence to the samples that it is scored on.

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
from cltrain.strategy.base import Strategy, overrides, scores_of

# So many samples are enough for the fit, and so many of a class for its centre.
_MOST_SCORED, _MOST_SCORES, _OF_A_CLASS = 4000, 1 << 22, 40
_MOST_KEPT = 1000
# With fewer right answers than this, the usual nearness is uncertain.
_FEW = 200
# In fewer dimensions, a vector's direction says too little of it.
_WIDE = 32


class Calibration(TypedDict):
    """What a checkpoint holds of the fit."""

    scale: float
    """The factor on the method's scores."""
    familiarity: NotRequired[dict[str, Tensor]]
    """The state of a `ck.nn.Familiarity`. A model without features has none."""
    on_inputs: NotRequired[bool]
    """Whether the familiarity takes the samples themselves, which are vectors, as its features."""
    scored: NotRequired[tuple[Tensor, Tensor]]
    """If the features are frozen, those that were fitted to, with their labels. They serve again
    when the run goes on without their data."""
    near_texts: NotRequired[Tensor]
    """For a vision-language model, the `usual` of a familiarity whose centres are text vectors."""
    interim: NotRequired["Calibration"]
    """In an unfinished run, the fit after its latest task. The other keys are then still those of
    the run that it continues."""


class Scored:
    """Evenly spaced samples of a run's scoring, so that the fit needs no pass of its own."""

    def __init__(self, strategy: Strategy, tasks: Sequence[Task], *, is_last: bool) -> None:
        most = min(_MOST_SCORED if is_last else 2 * _FEW, _MOST_SCORES // strategy.past_classes)
        self.strategy, self.step = strategy, sum(len(task.test) for task in tasks) // most + 1
        self.tasks, self.is_last = tasks, is_last
        self.lacks_data = not tasks[-1].has_whole_past
        self.parts: list[tuple[Tensor, Tensor, Tensor]] = []
        """Scores, features and labels."""
        self.sums: Tensor | None = None
        """Before the last task, each class's sum over all of its scored samples."""
        self._seen = 0

    def add(self, outputs: Outputs, labels: Tensor) -> None:
        rows = slice(-self._seen % self.step, None, self.step)
        self._seen += len(labels)
        if len(labels[rows]):
            kept = Outputs(outputs.logits[rows].clone(), outputs.features[rows].clone())
            self.parts.append((scores_of(self.strategy, kept), kept.features, labels[rows]))
        if not self.is_last:
            sums = class_sums(outputs.features.float(), labels, self.strategy.past_classes)
            self.sums = sums if self.sums is None else self.sums + sums

    def inputs(self) -> Tensor:
        """The samples of `parts`, as they are stored."""
        parts, seen = [], 0
        for task in self.tasks:
            if (first := -seen % self.step) < len(task.test):
                parts.append(task.test[first :: self.step].inputs)
            seen += len(task.test)
        return torch.cat(parts).float().cpu()


@torch.no_grad()
def fit(scored: Scored, batch_size: int, earlier: Calibration | None) -> Calibration:
    """`earlier` is that of the run which this one continues, or of its own last task."""
    strategy, parts = scored.strategy, list(scored.parts)
    if scored.lacks_data and earlier and "scored" in earlier:
        features, labels = (column.to(strategy.device) for column in earlier["scored"])
        rescored = map(strategy.network.from_features, features.split(batch_size))
        parts.append(
            (torch.cat([scores_of(strategy, part) for part in rescored]), features, labels)
        )
    scores, features, labels = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
    found = Calibration(scale=ck.nn.calibrating_scale(scores, labels))
    if (texts := strategy.context.texts) and features.shape[1] == texts.width and len(labels) > 1:
        vectors = texts.vectors(strategy.context.class_names[: strategy.past_classes]).cpu()
        found["near_texts"] = ck.nn.Familiarity(vectors).fit(features).usual
    if not scored.is_last:
        own = sum(len(part[2]) for part in scored.parts)
        _add_interim_familiarity(found, scored, features[:own], labels[:own], earlier)
        return Calibration(**(earlier or Calibration(scale=1.0)) | {"interim": found})
    by_head = strategy.network.ends_in_head and not overrides(strategy, "forward")
    if isinstance(strategy, FrozenFeatures) and by_head:
        kept = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:_MOST_KEPT]
        found["scored"] = features[kept], labels[kept]
    right = scores.argmax(1) == labels
    if features.shape[1] and right.sum() > 1:
        fitting = _FamiliarityFit(scored, batch_size, earlier)
        if (inputs := fitting.inputs_if_better(labels, right)) is not None:
            features, found["on_inputs"] = inputs, True
        found["familiarity"] = fitting.fitted(features, labels, right, on_inputs=inputs is not None)
    return found


def _add_interim_familiarity(
    found: Calibration,
    scored: Scored,
    features: Tensor,
    labels: Tensor,
    earlier: Calibration | None,
) -> None:
    """The scored samples give the centres too, since a pass after every task would be slow."""
    assert scored.sums is not None
    sums = _with_earlier_centres(scored.sums.cpu(), earlier, on_inputs=False)
    if sums.any(1).all():
        nearness = ck.nn.left_out_nearness(features, labels, sums, whitens=False)
        if len(nearness) > 1:
            found["familiarity"] = dict(
                ck.nn.Familiarity(sums, ck.nn.Familiarity.usual_of(nearness)).state_dict()
            )


class _FamiliarityFit:
    """Fits the familiarity of a finished run, on its features or on its inputs."""

    def __init__(self, scored: Scored, batch_size: int, earlier: Calibration | None) -> None:
        self.scored, self.strategy, self.tasks = scored, scored.strategy, scored.tasks
        self.batch_size, self.earlier = batch_size, earlier
        continues = self.scored.lacks_data and earlier and "familiarity" in earlier
        self.inherited = earlier if continues else None
        """If some data is gone, the fit that knew it. Its measure of nearness stays."""

    def inputs_if_better(self, labels: Tensor, right: Tensor) -> Tensor | None:
        """The scored vectors, if their nearest centre is right as often as the model is.

        They are then good features already. A network that trains on them keeps little but what
        tells its classes apart, and so maps foreign samples onto those classes.
        """
        strategy, example = self.strategy, self.tasks[0].test.example
        if self.inherited is not None:
            return self.scored.inputs() if self.inherited.get("on_inputs") else None
        are_wide = example.dim() == 2 and example.shape[1] >= _WIDE and example.is_floating_point()
        if not are_wide or self.scored.lacks_data:
            return None
        if isinstance(strategy, FrozenFeatures) or strategy.model is strategy.network.head:
            return None
        inputs = self.scored.inputs()
        centres, _, _ = self._training_side(inputs.shape[1], on_inputs=True)
        nearest = ck.nn.Familiarity(centres).cosines(inputs).argmax(1)
        return inputs if (nearest == labels).sum() >= right.sum() else None

    def fitted(
        self, features: Tensor, labels: Tensor, right: Tensor, *, on_inputs: bool
    ) -> dict[str, Tensor]:
        """The state of the familiarity. The arguments are of the scored samples."""
        sums, *some = self._training_side(features.shape[1], on_inputs=on_inputs)
        before = None if self.inherited is None else self.inherited["familiarity"]
        directions = None
        if before is None:
            directions = ck.nn.varying_directions(some[0], some[1], sums)
        elif before["centres"].shape[1] == sums.shape[1]:
            directions = before.get("directions")
        familiarity = ck.nn.Familiarity(sums, directions=directions)
        nearness = familiarity.nearness(features[right])
        if before is None and len(nearness) < _FEW and (on_inputs or self._never_trained()):
            nearness = _pooled(
                nearness, ck.nn.left_out_nearness(some[0], some[1], sums, whitens=True)
            )
        usual = ck.nn.Familiarity.usual_of(nearness)
        if before is not None:
            unscored = 1 - len(labels.unique()) / self.strategy.past_classes
            usual = _mixed(usual, before["usual"], unscored)
        return dict(familiarity.state_dict()) | {"usual": usual}

    def _never_trained(self) -> bool:
        """Whether the features owe nothing to the training samples."""
        strategy = self.strategy
        frozen = isinstance(strategy, FrozenFeatures) and not strategy.trains_first()
        return frozen or strategy.model is strategy.network.head

    def _training_side(self, width: int, *, on_inputs: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's sum, and some of the samples in those sums, with their labels.

        A class whose data is gone takes its samples in the memory, or else keeps its centre.
        """
        strategy, classes = self.strategy, self.strategy.past_classes
        counts = (task.stored.labels.unique(return_counts=True)[1] for task in self.tasks)
        steps = [max(1, int(count.min()) // _OF_A_CLASS) for count in counts]
        total = sum(len(task.train) // step for task, step in zip(self.tasks, steps, strict=True))
        sums, kept, stride, seen = torch.zeros(classes, width), [], total // _MOST_KEPT + 1, 0
        for task, step in zip(self.tasks, steps, strict=True):
            for features, labels in self._batches(task.train, step, on_inputs=on_inputs):
                sums += class_sums(features, labels, classes)
                rows, seen = slice(-seen % stride, None, stride), seen + len(labels)
                kept.append((features[rows].clone(), labels[rows]))
        if self.scored.lacks_data and len(strategy.memory):
            stored = self._batches(strategy.memory.samples(), 1, on_inputs=on_inputs)
            sums = _filled(sums, sum((class_sums(*part, classes) for part in stored), 0 * sums))
        features, labels = map(torch.cat, zip(*kept, strict=True))
        return _with_earlier_centres(sums, self.earlier, on_inputs=on_inputs), features, labels

    def _batches(
        self, samples: Samples, step: int, *, on_inputs: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The features and labels of every `step`th sample. None passes a frozen network again."""
        strategy = self.strategy
        if not (isinstance(strategy, FrozenFeatures) and strategy.has_passed(samples)) and step > 1:
            samples, step = samples[::step], 1
        if on_inputs:
            parts = (inputs for inputs, *_ in samples.batches(self.batch_size))
        else:
            parts = (outputs.features for outputs in strategy.outputs(samples, self.batch_size))
        start = 0
        for features in parts:
            rows, stop = slice(-start % step, None, step), start + len(features)
            if len(labels := samples.labels[start:stop][rows]):
                yield features[rows].float().cpu(), labels.cpu()
            start = stop


def _pooled(scored: Tensor, trained: Tensor) -> Tensor:
    """Both, unless the training samples lie clearly nearer, as near copies of each other do."""
    if len(trained) < 2:
        return scored
    agree = trained.mean() - scored.mean() < 2.5 * trained.std() / len(scored) ** 0.5
    return torch.cat([scored, trained]) if agree else scored


def _mixed(first: Tensor, second: Tensor, share: float) -> Tensor:
    """The mean and the standard deviation of a mixture that has this share of the second."""
    between = share * (1 - share) * (first[0] - second[0]) ** 2
    variance = (first[1] ** 2).lerp(second[1] ** 2, share) + between
    return torch.stack([first[0].lerp(second[0], share), variance.sqrt()])


def _with_earlier_centres(sums: Tensor, earlier: Calibration | None, *, on_inputs: bool) -> Tensor:
    if not earlier or "familiarity" not in earlier or earlier.get("on_inputs", False) != on_inputs:
        return sums
    before = earlier["familiarity"]["centres"]
    if before.shape[1] != sums.shape[1]:
        return sums
    return _filled(sums, F.pad(before, (0, 0, 0, len(sums) - len(before))))


def _filled(centres: Tensor, others: Tensor) -> Tensor:
    return torch.where(centres.any(1, keepdim=True), centres, others)
