"""Weight aligning (Zhao et al., 2020)."""

from dataclasses import dataclass

import torch

from cltrain import Task
from cltrain.methods.shared import DistilsWithExemplars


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

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        if self.past_classes and task.new_classes:
            weight = self.network.linear_head().weight
            old, new = weight[: self.past_classes], weight[self.past_classes : self.seen_classes]
            factor = old.norm(dim=1).mean() / new.norm(dim=1).mean()
            new *= factor.clamp(max=1) if self.options.only_shrinks else factor
        super().end_task(task)
