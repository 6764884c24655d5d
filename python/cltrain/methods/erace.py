"""ER-ACE (Caccia et al., 2022)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain import Batch, LossTerm, Outputs, Step, Strategy, Task, from_targets
from cltrain.methods.shared import heads
from cltrain.options import Weight


class ERACE(Strategy):
    """Replay with an asymmetric cross-entropy.

    The new samples' softmax leaves out the classes that their batch lacks, so it pushes none of
    them down. The replayed samples' softmax has all classes.
    """

    @dataclass(frozen=True)
    class Options:
        cosine_scale: Weight = 10.0
        """The logits are this times the cosines with the head's rows. 0 keeps the model's own."""
        from_start: bool = True
        """Mask and replay in the first task too, as the authors do and Mammoth does not."""

    name = "erace"
    capture_blocker = None
    stores = joins_batches = True
    ops = heads.OPS

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        if self.options.cosine_scale:
            heads.give_rows_a_direction(self.network, self.context.generator)

    def forward(self, batch: Batch) -> Outputs:
        outputs = super().forward(batch)
        if not (scale := self.options.cosine_scale):
            return outputs
        return Outputs(scale * heads.cosines(self.network, outputs.features), outputs.features)

    def prepare(self, step: Step) -> Step:
        # As in the authors' code, the classes from the last one seen upward stay in the softmax.
        classes = torch.arange(self.seen_classes - 1, device=self.device)
        absent = (classes != step.stored.labels[:, None]).all(0)
        return step.with_each_batch(drawn=[absent] * len(step.batches))

    @property
    def has_begun(self) -> bool:
        """Whether this task masks and replays."""
        return self.options.from_start or self.tasks_done > 0

    def main_term(self) -> LossTerm:
        return LossTerm(self.among_present_classes) if self.has_begun else super().main_term()

    def among_present_classes(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The cross-entropy without the classes that the batch lacks."""
        absent = F.pad(batch.drawn, (0, outputs.logits.shape[1] - len(batch.drawn)))
        return self.label_loss.loss(batch.labels, outputs.logits.masked_fill(absent, -torch.inf))

    def terms(self) -> list[LossTerm]:
        return [from_targets(self.label_loss, self.memory.labels)] if self.has_begun else []
