"""Joint training."""

import functools
import operator

import torch

from cltrain import Samples, Task
from cltrain.methods.shared import KeepsFirstWeights, Streamed


class Joint(KeepsFirstWeights):
    """Training on all data so far, the upper bound.

    At each task it starts again from the first weights.
    """

    name = "joint"
    capture_blocker = None
    accepts = ()

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        self.restart(optimizer)

    def training_samples(self, task: Task) -> Samples:
        parts = [earlier.train for earlier in task.so_far()]
        streamed = any(isinstance(part, Streamed) for part in parts)
        return functools.reduce(operator.add, parts) if streamed else Samples.joined(parts)
