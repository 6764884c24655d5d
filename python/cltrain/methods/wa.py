"""Weight aligning (Zhao et al., 2020)."""

from dataclasses import dataclass

from cltrain import Task
from cltrain.methods.shared import DistilsWithExemplars, heads


class WeightAligning(DistilsWithExemplars):
    """Weight aligning.

    After each task, the head's rows for the new classes are scaled to the old rows' mean norm.
    """

    @dataclass(frozen=True)
    class Options(DistilsWithExemplars.Options):
        only_shrinks: bool = True
        """Leave new rows that are shorter than the old ones. Enlarging them adds to their bias."""

    name = "wa"
    capture_blocker = None

    def end_task(self, task: Task) -> None:
        head = self.network.linear_head()
        heads.align(head, task.new_classes, only_shrinks=self.options.only_shrinks)
        super().end_task(task)
