"""Weight aligning (Zhao et al., 2020)."""

import torch

from cltrain.data.tasks import Task
from cltrain.methods.shared.distilling import DistilsWithExemplars


class WeightAligning(DistilsWithExemplars):
    """Weight aligning.

    After each task, the head's rows for the new classes are scaled to the old rows' mean norm.
    """

    name = "wa"

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        if self.past_classes and task.new_classes:
            weight = self.network.linear_head().weight
            old, new = weight[: self.past_classes], weight[self.past_classes : self.seen_classes]
            new *= old.norm(dim=1).mean() / new.norm(dim=1).mean()
        super().end_task(task)
