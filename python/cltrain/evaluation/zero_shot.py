"""How much each task costs a vision-language model in zero-shot accuracy on the later classes.

That accuracy is the share of the later classes' test samples whose embedding lies nearest to their
own class's text vector, among all of the run's classes. It is taken before and after each task.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cltrain.data.tasks import Task
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.models.towers import ImageTower, is_number
from cltrain.strategy.base import Strategy

_BEFORE, _AFTER, _COST = "zero_shot_before", "zero_shot_after", "zero_shot_cost"


class ZeroShotCost:
    """Adds its figures to those of the method. A frozen tower costs 0, and is never called."""

    def __init__(
        self, strategy: Strategy, tower: ImageTower, tasks: Sequence[Task], batch_size: int
    ) -> None:
        self.strategy, self.tower, self.tasks, self.batch_size = strategy, tower, tasks, batch_size
        self._counts: Tensor | None = None
        """[2, classes]: the right answers and the samples, for the tower as it is now."""

    def begin_task(self, task: Task, figures: dict[str, list[Any]]) -> None:
        """A task that resumes has its first figure already."""
        if len(before := figures.setdefault(_BEFORE, [])) == self.strategy.tasks_done:
            before.append(self._accuracy(task) if self._may_move() else None)

    def end_task(self, task: Task, figures: dict[str, list[Any]], *, took_steps: bool) -> None:
        """What is undefined or was not measured is None."""
        before, self._counts = figures[_BEFORE][-1], None
        after = cost = None
        if before is not None and (after := self._accuracy(task)) is not None:
            cost = before - after
        elif self._later(task) and (self.tower.is_frozen() or not took_steps):
            cost = 0.0
        figures.setdefault(_AFTER, []).append(after)
        figures.setdefault(_COST, []).append(cost)

    def _may_move(self) -> bool:
        strategy = self.strategy
        if isinstance(strategy, FrozenFeatures) and (
            strategy.tasks_done or not strategy.trains_first()
        ):
            return False
        return not self.tower.is_frozen()

    def _later(self, task: Task) -> list[Task]:
        """The tasks that have a class which comes after this task."""
        return [other for other in self.tasks if other.classes[-1] >= task.new_classes.stop]

    def _accuracy(self, task: Task) -> float | None:
        names, later = self.strategy.context.class_names, self._later(task)
        if not later or any(map(is_number, names)):
            return None
        if self._counts is None:
            self._counts = self._counted(later)
        right, samples = self._counts[:, task.new_classes.stop :].sum(1).tolist()
        return 100 * right / samples if samples else None

    @torch.no_grad()
    def _counted(self, tasks: list[Task]) -> Tensor:
        context = self.strategy.context
        vectors, labels, hits = self.tower.texts.vectors(context.class_names), [], []
        with context.whole.keeping_modes():
            context.whole.eval()
            for task in tasks:
                for inputs, own in task.test.batches(self.batch_size):
                    cosines = self.tower.embed(context.transform.plain(inputs)) @ vectors.T
                    labels.append(own)
                    hits.append(cosines.argmax(1) == own)
        every, right = torch.cat(labels).cpu(), torch.cat(hits).cpu()
        return torch.stack([part.bincount(minlength=len(vectors)) for part in (every[right], every)])
