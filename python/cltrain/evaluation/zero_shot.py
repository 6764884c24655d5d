"""How much each task costs a vision-language model in zero-shot accuracy on the later classes.

That accuracy is the share of the later classes' test samples whose features lie nearest to their
own class's text vector, among all of the run's classes. It is taken before and after each task.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cltrain.data.tasks import Task
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.models.vision_language import embedded
from cltrain.strategy.base import Strategy

Figures = dict[str, float | None]
"""A task's `before`, `after` and `cost`. What is undefined or was not measured is None."""


class ZeroShotCost:
    """Measures the image tower. One that cannot move costs 0, and is never called."""

    def __init__(
        self, strategy: Strategy, tower: nn.Module, tasks: Sequence[Task], batch_size: int
    ) -> None:
        self.strategy, self.tower, self.tasks, self.batch_size = strategy, tower, tasks, batch_size
        self._counts: Tensor | None = None
        """[2, classes]: the right answers and the samples, for the tower as it is now."""

    def before(self, task: Task, *, measures: bool) -> Figures:
        """The figures that are known at the start of the task."""
        figures: Figures = dict.fromkeys(("before", "after", "cost"))
        if self._later(task) and not self._may_move():
            figures["cost"] = 0.0
        elif measures:
            figures["before"] = self._accuracy(task)
        return figures

    def complete(self, figures: Figures, task: Task) -> None:
        """Adds those at its end."""
        before, self._counts = figures["before"], None
        if before is not None and (after := self._accuracy(task)) is not None:
            figures |= {"after": after, "cost": before - after}

    def _may_move(self) -> bool:
        strategy = self.strategy
        if isinstance(strategy, FrozenFeatures):
            return strategy.trains_first() and not strategy.tasks_done
        named = self.tower.named_parameters()
        return any(param.requires_grad for name, param in named if not name.startswith("head."))

    def _later(self, task: Task) -> list[Task]:
        """The tasks that have a class which comes after this task."""
        return [other for other in self.tasks if other.classes[-1] >= task.new_classes.stop]

    def _accuracy(self, task: Task) -> float | None:
        if not (later := self._later(task)):
            return None
        if self._counts is None:
            self._counts = self._counted(later)
        right, samples = self._counts[:, task.new_classes.stop :].sum(1).tolist()
        return 100 * right / samples if samples else None

    @torch.no_grad()
    def _counted(self, tasks: list[Task]) -> Tensor:
        context = self.strategy.context
        assert context.texts is not None
        vectors, labels, hits = context.texts.vectors(context.class_names), [], []
        with context.whole.keeping_modes():
            context.whole.eval()
            for task in tasks:
                for inputs, own, *_ in task.test.batches(self.batch_size):
                    features = embedded(self.tower, context.transform.plain(inputs))
                    labels.append(own)
                    hits.append((features @ vectors.T).argmax(1) == own)
        every, right = torch.cat(labels).cpu(), torch.cat(hits).cpu()
        counts = (part.bincount(minlength=len(vectors)) for part in (every[right], every))
        return torch.stack(list(counts))
