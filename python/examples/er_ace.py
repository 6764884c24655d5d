"""A method of one's own: clkernels run --method python/examples/er_ace.py:ERACE"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import cltrain


class ERACE(cltrain.Strategy):
    """Experience replay with an asymmetric cross-entropy (Caccia et al., 2022)."""

    @dataclass(frozen=True)
    class Options:
        replay_weight: float = 1.0
        """Weight of the loss on replayed samples."""

    stores = True  # Each step's new samples go to the memory.
    capture_blocker = None  # On a GPU its step may run as a CUDA graph.

    def main_term(self) -> cltrain.LossTerm:
        return cltrain.LossTerm(self.new_loss)

    def terms(self) -> list[cltrain.LossTerm]:
        return [cltrain.LossTerm(self.replay_loss, self.memory.labels)] if self.tasks_done else []

    def new_loss(self, batch: cltrain.Batch, outputs: cltrain.Outputs) -> torch.Tensor:
        """Earlier classes that the batch lacks stay out of the softmax, so none is pushed down."""
        classes = torch.arange(outputs.logits.shape[1], device=self.device)
        absent = (classes < self.past_classes) & (classes != batch.labels[:, None]).all(0)
        return F.cross_entropy(outputs.logits.masked_fill(absent, -torch.inf), batch.labels)

    def replay_loss(self, batch: cltrain.Batch, outputs: cltrain.Outputs) -> torch.Tensor:
        return self.options.replay_weight * F.cross_entropy(outputs.logits, batch.labels)


def main() -> float:
    return cltrain.run(method=ERACE, refresh="diagonal")["summary"]["task_il"]
