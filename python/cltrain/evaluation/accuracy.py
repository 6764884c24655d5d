"""Accuracy after a task and at any time, and telling a user that it is near chance."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cltrain.data.samples import Streamed
from cltrain.data.tasks import Task
from cltrain.evaluation.diagnostics import MOST_SAMPLES, Collapse, FeatureShift
from cltrain.models.network import Outputs
from cltrain.strategy.base import Strategy, has_scores, predictions, scores_of
from cltrain.strategy.cache import Pooled
from cltrain.strategy.predicting import best_within, mask_of

# Building a pool costs about as much as this many small passes.
_FEW_TASKS = 5

Note = Callable[[Outputs, Tensor], None]
"""Gets the outputs and the labels of each batch that is scored."""


class Evaluation(NamedTuple):
    """What one pass over the test samples has measured."""

    rows: dict[str, list[Any]]
    """By measure, a figure for each task."""
    collapse: Collapse
    confusion: Tensor
    """Rows of (true class, predicted class, count)."""


class _Group:
    """Consecutive tasks that are scored together. A task that fills a batch is alone in one."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.sizes = tasks, [len(task.test) for task in tasks]
        self.samples = Pooled([task.test for task in tasks]) if tasks[1:] else tasks[0].test
        self.device = self.samples.labels.device
        self.owners = torch.repeat_interleave(torch.tensor(self.sizes)).to(self.device)
        """Each sample's task, counted within the group."""

    @functools.cached_property
    def membership(self) -> Tensor:
        """[tasks, classes so far + 1]: whether a class is in a task. Later ones are in none."""
        count = self.tasks[-1].new_classes.stop + 1
        return torch.stack([mask_of(task.classes, count, self.device) for task in self.tasks])

    def predicted(self, strategy: Strategy, outputs: Outputs) -> list[Tensor]:
        """Each sample's class among all classes so far, and among those of its own task."""
        seen = range(strategy.past_classes)
        if not self.tasks[1:]:
            return predictions(strategy, outputs, [seen, self.tasks[0].classes])
        allowed = self.membership[self.owners, :-1]
        scores = scores_of(strategy, outputs)[:, : allowed.shape[1]]
        within_task = scores.masked_fill(~allowed, -torch.inf).argmax(1)
        return [*predictions(strategy, outputs, [seen]), within_task]

    def percentages(self, among_all: Tensor, within_task: Tensor) -> dict[str, list[float]]:
        labels, last = self.samples.labels, self.membership.shape[1] - 1
        routed = self.membership[self.owners, among_all.clamp(max=last)]
        hits = torch.stack([among_all == labels, within_task == labels, routed]).long()
        counts = hits.new_zeros(3, len(self.tasks)).index_add_(1, self.owners, hits).tolist()
        return {
            measure: [100 * count / size for count, size in zip(row, self.sizes, strict=True)]
            for measure, row in zip(("class_il", "task_il", "routing"), counts, strict=True)
        }


class Scorer:
    """Scores the tasks that have been learned. The `Trainer` calls it after each task.

    Small tasks are pooled into full batches, or a run of T tasks would make T²/2 small passes.
    """

    def __init__(self, strategy: Strategy, batch_size: int) -> None:
        self.strategy, self.batch_size = strategy, batch_size
        self._closed: list[_Group] = []
        self._open: list[_Group] = []
        """The latest tasks, each alone, which do not fill a batch yet."""
        self._count = 0

    @torch.no_grad()
    def evaluate(
        self, tasks: Sequence[Task], shift: FeatureShift, note: Note | None = None
    ) -> Evaluation:
        """`tasks` are all that have been learned, of which those of earlier calls come first."""
        strategy, classes = self.strategy, self.strategy.past_classes
        collapse = Collapse(classes)
        rows: dict[str, list[Any]] = {"class_il": [], "task_il": [], "routing": []}
        shifts, pairs = [], []
        for group in self._groups(tasks):
            answers, parts, done = [], [], 0
            for outputs in strategy.outputs(group.samples, self.batch_size):
                answers.append(torch.stack(group.predicted(strategy, outputs)))
                parts.append(outputs.features.cpu())
                if note is not None:
                    note(outputs, group.samples.labels[done : done + len(parts[-1])])
                done += len(parts[-1])
            (among_all, within_task), features = torch.cat(answers, 1), torch.cat(parts)
            for measure, values in group.percentages(among_all, within_task).items():
                rows[measure] += values
            shifts += shift.measure([task.index for task in group.tasks], features, group.sizes)
            collapse.add(features, group.samples.labels)
            pairs.append(group.samples.labels * classes + among_all)
        codes, counts = torch.cat(pairs).cpu().unique(return_counts=True)
        confusion = torch.stack([codes // classes, codes % classes, counts], 1)
        return Evaluation(rows | {"feature_shift": shifts}, collapse, confusion)

    def _groups(self, tasks: Sequence[Task]) -> Iterator[_Group]:
        room = min(self.batch_size, MOST_SAMPLES) if has_scores(self.strategy) else 0
        for task in tasks[self._count :]:
            waiting = sum(group.sizes[0] for group in self._open)
            if self._open and (waiting + len(task.test) > room or isinstance(task.test, Streamed)):
                self._close()
            self._open.append(_Group([task]))
            if isinstance(task.test, Streamed):  # Pooling would hold its samples.
                self._close()
        self._count = len(tasks)
        yield from self._closed
        if len(self._open) > _FEW_TASKS:
            yield _Group([group.tasks[0] for group in self._open])
        else:
            yield from self._open

    def _close(self) -> None:
        self._closed.append(_Group([group.tasks[0] for group in self._open]))
        self._open = []


def percentages(predicted: Sequence[Tensor], task: Task) -> dict[str, float]:
    """A task's figures, from its test predictions among all classes and among its own."""
    return {measure: row[0] for measure, row in _Group([task]).percentages(*predicted).items()}


@torch.no_grad()
def evaluate_ahead(strategy: Strategy, task: Task, batch_size: int) -> dict[str, float]:
    """The accuracies on a task that has not been learned yet, for forward transfer."""
    allowed = range(task.new_classes.stop), task.classes
    parts = (best_within(part.logits, allowed) for part in strategy.outputs(task.test, batch_size))
    scores = percentages(list(torch.cat(list(map(torch.stack, parts)), 1)), task)
    return {kind: scores[kind] for kind in ("class_il", "task_il")}


class Anytime:
    """Counts the training samples, and scores the model when that is due."""

    def __init__(
        self, strategy: Strategy, tasks: Sequence[Task], state: dict[str, Any], batch_size: int
    ) -> None:
        """`state` is part of the run's record, and is updated in place."""
        self.strategy, self.tasks, self.state, self.batch_size = strategy, tasks, state, batch_size
        met = torch.arange(tasks[-1].new_classes.stop) < tasks[0].new_classes.start
        if "met" in state:
            met[: len(state["met"])] |= state["met"].cpu()
        state |= {"count": 0, "samples": [], "accuracy": []} | state
        state["met"] = met.to(strategy.device)

    def is_due_after(self, labels: Tensor, every: int) -> bool:
        """Notes a step's samples, and says whether they have passed a multiple of `every`."""
        self.state["met"].index_fill_(0, labels, True)
        self.state["count"] += len(labels)
        return self.state["count"] % every < len(labels)

    @torch.no_grad()
    def score(self) -> None:
        """Adds a point to the curve. It leaves the model in the mode that it had."""
        strategy, met = self.strategy, self.state["met"]
        allowed, hits = [met.nonzero()[:, 0].tolist()], []
        with strategy.context.whole.keeping_modes():
            for task in self.tasks:
                if (known := met[task.test.labels]).any():
                    samples = task.test if known.all() else task.test[known]
                    parts = strategy.outputs(samples, self.batch_size)
                    answers = torch.cat([predictions(strategy, part, allowed)[0] for part in parts])
                    hits.append(answers == samples.labels)
        if hits:
            self.state["samples"].append(self.state["count"])
            self.state["accuracy"].append(100 * int(torch.cat(hits).sum()) / sum(map(len, hits)))


# With fewer steps than this in a task, a network from random weights has hardly moved.
_FEW_STEPS = 100


def advice_if_near_chance(results: dict[str, Any], classes: int, *, pretrained: bool) -> str | None:
    """A message if the final accuracy is within a quarter, or two standard errors, of chance."""
    chance, accuracy = 100 / classes, results["summary"]["accuracy"]
    error = math.sqrt(chance * (100 - chance) / sum(results["test_samples"]))
    if classes < 2 or accuracy > min(max(1.25 * chance, chance + 2 * error), 50 + chance / 2):
        return None
    steps, remedies = results["steps"] // len(results["classes"]), []
    if any(len(names) == 1 for names in results["classes"]):
        remedies.append("lower --tasks, since a task of one class teaches no contrast")
    if results["summary"]["task_il"] > 75 and results["classes"][1:]:
        remedies.append("choose a --method that forgets less, or a larger --buffer-size")
    if 0 < steps < _FEW_STEPS:
        remedies.append(f"raise --epochs, since a task had only {steps} steps")
    if pretrained:
        remedies.append("leave the pretrained weights as they are, with --freeze or --method ncm")
    else:
        remedies.append("try another --lr, or for photos --model facebook/dinov2-small")
    return (
        f"the run ended near chance: {accuracy:.1f}% are right, and guessing gives {chance:.1f}%. "
        f"What to try: {'; '.join(remedies)}"
    )
