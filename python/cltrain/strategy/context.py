"""What the engine gives a method besides its options."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cltrain.data.transform import Transform
from cltrain.distributed import Ranks
from cltrain.models.network import Network
from cltrain.strategy.cache import Cache
from cltrain.strategy.memory import Memory


@dataclass
class StrategyContext:
    """The parts of a run that a method works with, and its progress. The engine updates it."""

    network: Network
    transform: Transform
    memory: Memory
    generator: torch.Generator
    """For the method's own random choices. It is on the CPU, and checkpoints hold its state."""
    task_sizes: tuple[int, ...]
    """Each task's new classes. Use later tasks' only to size a model, or to refuse a run early."""
    tasks: int
    own_heads: bool
    """Whether the run has --heads per-task."""
    ranks: Ranks
    terms: Sequence[Any] = ()
    """What was given as `cltrain.run(terms=...)`."""
    new_classes: range = range(0)
    """The classes that the current task is the first to have."""
    in_task: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))
    """For each class so far, whether the current task has it. It is on the run's device."""
    tasks_done: int = 0
    past_classes: int = 0
    teacher: Network | None = None
    """The network as the last task left it, if the method or a plug-in needs a teacher."""
    frozen_features: Cache[Tensor] | None = None
    """The features of stored samples, while nothing but the model's head can change."""
