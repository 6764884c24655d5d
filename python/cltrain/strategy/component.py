"""What a method and a plug-in have in common."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cltrain.data.tasks import Task
from cltrain.strategy.terms import LossTerm

CLASSIFYING_HOOKS = "scores", "predict", "vertices"


class Component:
    """The declarations and hooks of both `Strategy` and `Plugin`.

    The engine does its own work around each hook. So an override needs `super()` only to keep what
    a parent method does there.
    """

    @dataclass(frozen=True)
    class Options:
        """Each field becomes a flag, and the docstring below it becomes the flag's help."""

    options: Any
    name: ClassVar[str]
    """What the command line calls a built-in one."""
    stores = False
    """Whether each step's new samples go to the memory, which keeps a random share of them."""
    stores_logits = False
    """Whether their logits are stored too. A first-task term on `memory.logits` implies it."""
    needs_teacher = False
    """Whether each batch after the first task carries the last task's outputs, as `teacher`."""
    relearns_classes = True
    """Whether a later task may have a class that an earlier one had."""
    has_class_state = False
    """Whether it keeps something for each class that it has learned, such as a mean.

    It then cannot score a class ahead of its task, nor learn permuted or rotated images.
    """
    score_scale: float = 1.0
    """The factor on its `scores` before the softmax that gives probabilities."""
    capture_blocker: str | None = None
    """Why its step cannot run as a CUDA graph, or None if it can.

    A class outside this package runs eagerly unless its own body sets this to None.
    """
    ops: Sequence[str] = ()
    """The ops that a built-in one calls, which a run on a GPU checks first."""

    def terms(self) -> list[LossTerm]:
        """The terms that it adds to the main term of the loss."""
        return []

    def parameters(self) -> list[Tensor]:
        """Parameters of its own, for the optimizer to train beside the model's."""
        return []

    def end_task(self, task: Task) -> None:
        """Called after a task's last step, before the task is scored."""

    def vertices(self) -> Tensor | None:
        """A unit vector for each class, to classify the features by the nearest one."""
        return None

    def etf(self) -> Tensor | None:
        """The vertices that training pulls the features to, for the measures of neural collapse."""
        return None

    def graph_key(self) -> Hashable:
        """A value that changes whenever a step of the same task would launch other kernels."""
        return None

    def generators(self) -> list[torch.Generator]:
        """The generators of its own, on the device, that a captured step draws from."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """All that it keeps from step to step, as tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned, with its tensors on the run's device."""


def is_built_in(kind: type) -> bool:
    """Whether the class is part of this package."""
    return kind.__module__.startswith("cltrain.")


def overridden_outside(component: object, hook: str) -> bool:
    """Whether the hook that the engine would call comes from a user's class."""
    return not is_built_in(next(kind for kind in type(component).__mro__ if hook in vars(kind)))
