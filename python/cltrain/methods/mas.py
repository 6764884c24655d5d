"""Memory-aware synapses (Aljundi et al., 2018)."""

from dataclasses import dataclass

import torch

from cltrain import Batch, Task
from cltrain.methods.shared import Anchored
from cltrain.options import Count, Weight


class MAS(Anchored):
    """Memory-aware synapses.

    A weight's importance is the mean over samples of |∂‖logits‖²/∂θ|, averaged over the tasks.
    """

    @dataclass(frozen=True)
    class Options(Anchored.Options):
        strength: Weight = 0.1
        """Weight of the penalty. The authors' 1 goes with a learning rate of 0.0008."""
        samples: Count = 512
        """Samples of a task that estimate its importance. Each takes a pass of its own."""

    name = "mas"
    capture_blocker = None

    @torch.enable_grad()
    def end_task(self, task: Task) -> None:
        rows = torch.randperm(len(task.train), generator=self.context.generator)
        samples, sums = task.train[rows[: self.options.samples]].held(), self.zeros()
        self.model.eval()
        for inputs, _ in samples.batches(1):
            logits = self.forward(Batch.unlabelled(self.transform.plain(inputs))).logits
            grads = torch.autograd.grad(logits.square().sum(), self.trained, materialize_grads=True)
            torch._foreach_add_(sums, [grad.to_dense().abs() for grad in grads])
        for mean, total in zip(self.importance, sums, strict=True):
            mean.lerp_(total / len(samples), 1 / (self.tasks_done + 1))
        self.anchors = self.copy_of_weights()
