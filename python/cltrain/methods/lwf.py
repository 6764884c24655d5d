"""Learning without forgetting (Li and Hoiem, 2017)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from clkernels.objective import NegativeEntropy
from cltrain import Batch, LossTerm, Outputs, Strategy, from_teacher
from cltrain.options import Positive, Weight


class LwF(Strategy):
    """Learning without forgetting.

    It distils the last task's model on the new samples, over the past classes.
    """

    @dataclass(frozen=True)
    class Options:
        alpha: Weight = 1.0
        """Weight of the distillation."""
        temperature: Positive = 2.0
        """The temperature of both networks' softmax in the distillation."""

    name = "lwf"
    capture_blocker = None
    needs_teacher = True

    def main_term(self) -> LossTerm:
        return super().main_term() if self.context.own_heads else LossTerm(self.among_seen_classes)

    def among_seen_classes(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The cross-entropy without the outputs of classes that are still to come."""
        return F.cross_entropy(outputs.logits[:, : self.seen_classes], batch.labels)

    def terms(self) -> list[LossTerm]:
        if not self.tasks_done:
            return []
        potential = NegativeEntropy(self.options.temperature)
        return [from_teacher(potential, self.past_classes, self.options.alpha)]
