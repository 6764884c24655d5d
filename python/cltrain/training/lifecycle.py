"""The engine's own work around a method's hooks: building it, changing tasks, and its state."""

from typing import Any

import torch
from torch import Tensor

from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.options.settings import Settings
from cltrain.strategy import validation
from cltrain.strategy.base import (
    CLASSIFYING_HOOKS,
    Strategy,
    StrategyContext,
    cross_entropy,
    is_built_in,
    overridden_outside,
)
from cltrain.strategy.predicting import mask_of
from cltrain.training.objective import Objective

# The engine's keys in a method's state. A key of the method's own that clashes gets the prefix.
_KEYS = "classes", "done", "memory", "transform", "generator", "teacher", "plugins"
_PREFIX = "method."


def build(settings: Settings, context: StrategyContext) -> Objective:
    """Makes the method and its plug-ins, and provides what they declare that they need."""
    strategy: Strategy = _made(settings.strategy, context, settings.method)
    for group, kind in settings.plugins.items():
        strategy.plugins.append(_made(kind, strategy, settings.added[group]))
    objective, name = Objective(strategy), type(strategy).__name__
    if objective.has_users_code:
        strategy.network.reads_features = True
    memory, parts = strategy.memory, objective.components
    memory.keeps_logits = any(part.stores_logits for part in parts)
    memory.is_reservoir = memory.keeps_logits or any(part.stores for part in parts)
    if memory.is_reservoir and strategy.fills_memory:
        raise InputError(
            f"{name} chooses by itself what the memory holds, so nothing may set `stores`. A term "
            "on memory.labels replays what it has chosen"
        )
    for hook in CLASSIFYING_HOOKS:
        for plugin in strategy.plugins if overridden_outside(strategy, hook) else ():
            if plugin.classifies():
                raise InputError(
                    f"{name}.{hook} would be ignored, since {type(plugin).__name__} predicts"
                )
    return objective


def _made(kind: Any, *arguments: Any) -> Any:
    component = kind(*arguments)
    if not hasattr(component, "memory"):
        raise InputError(f"{kind.__name__}.__init__ must pass its arguments on to super().__init__")
    return component


def parameters(strategy: Strategy) -> list[Tensor]:
    """All that the optimizer trains: the model's, the plug-ins' and the method's own."""
    added = (param for part in (*strategy.plugins, strategy) for param in part.parameters())
    return list(dict.fromkeys([*strategy.model.parameters(), *added]))


def capture_blocker(objective: Objective) -> str | None:
    """Why the method's step cannot run as a CUDA graph, or None if it can."""
    for part in objective.components:
        kind = type(part)
        if (
            not is_built_in(kind)
            and "capture_blocker" not in vars(kind)
            and not part.capture_blocker
        ):
            return (
                f"{kind.__name__} does not declare that its step can be captured. If `clkernels "
                "check --method` says that it can, set `capture_blocker = None` in the class"
            )
        if part.capture_blocker is not None:
            return part.capture_blocker
    return None


def enter_task(strategy: Strategy, task: Task) -> None:
    """Tells the method which classes the task has, also when a run resumes within the task."""
    context = strategy.context
    context.new_classes = task.new_classes
    context.in_task = mask_of(task.classes, task.new_classes.stop, strategy.device)


def begin_task(objective: Objective, task: Task, optimizer: torch.optim.Optimizer) -> None:
    """Starts a task for the method, and then for its plug-ins."""
    strategy = objective.strategy
    enter_task(strategy, task)
    strategy.begin_task(task, optimizer)
    for plugin in strategy.plugins:
        plugin.begin_task(task)
    objective.reset()
    hooks = ("record", "begin_task", "begin_epoch", "end_task")
    may_store = any(
        hasattr(part, hook) and overridden_outside(part, hook)
        for part in objective.components
        for hook in hooks
    )
    if strategy.tasks_done or not (
        may_store or strategy.memory.is_reservoir or strategy.fills_memory
    ):
        _check_memory_is_filled(objective)


def _check_memory_is_filled(objective: Objective) -> None:
    memory = objective.strategy.memory
    for term in objective.terms() if objective.has_users_code else ():
        if getattr(term.source, "__self__", None) is memory and memory.capacity and not len(memory):
            advice = (
                "call super().record" if memory.is_reservoir else "set `stores = True` in the class"
            )
            raise InputError(
                f"{validation.name_of(term)} replays samples, but nothing stores any: {advice}"
            )


def check_steps_are_not_needed(objective: Objective) -> None:
    """For a task without steps: refuses a user's terms, which would be dropped."""
    if objective.has_users_code and objective.terms()[1:]:
        raise InputError(
            f"{type(objective.strategy).__name__} takes no training steps in this task, so it "
            f"cannot honour the term {validation.name_of(objective.terms()[1])}"
        )


def end_task(objective: Objective, task: Task) -> None:
    """Ends a task for the method and its plug-ins, and keeps the network as the next teacher."""
    context = objective.strategy.context
    for part in objective.components:
        part.end_task(task)
    context.tasks_done, context.past_classes = context.tasks_done + 1, task.new_classes.stop
    if any(part.needs_teacher for part in objective.components):
        context.teacher = objective.strategy.network.frozen_copy()
    objective.reset()


def extend_tasks(
    strategy: Strategy, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
) -> None:
    """Makes room for more tasks than the method was built for."""
    context = strategy.context
    context.task_sizes, context.tasks = sizes, tasks
    strategy.label_loss = cross_entropy(context)
    outputs = context.past_classes if strategy.grows_head else sum(sizes)
    strategy.memory.widen_logits(strategy.network.grow(outputs, optimizer))
    strategy.extend_tasks(optimizer)


def state_of(strategy: Strategy) -> dict[str, Any]:
    """The state of the method and its plug-ins, with what the engine keeps for them."""
    context, states = strategy.context, []
    for part in (strategy, *strategy.plugins):
        if not isinstance(state := part.state_dict(), dict):
            raise InputError(f"{type(part).__name__}.state_dict must return a dict")
        states.append(state)
    return {
        "classes": (context.new_classes.start, context.new_classes.stop),
        "done": (context.tasks_done, context.past_classes),
        "memory": context.memory.state_dict(),
        "transform": context.transform.state_dict(),
        "generator": context.generator.get_state(),
        "teacher": None if context.teacher is None else context.teacher.model.state_dict(),
        "plugins": states[1:],
    } | {_PREFIX + key if key in _KEYS else key: value for key, value in states[0].items()}


def load_state(objective: Objective, state: dict[str, Any]) -> None:
    """The inverse of `state_of`. The model's own state must have been loaded."""
    strategy, context = objective.strategy, objective.strategy.context
    context.new_classes = range(*state["classes"])
    context.tasks_done, context.past_classes = state["done"]
    context.memory.load_state_dict(state["memory"])
    context.transform.load_state_dict(state["transform"])
    context.generator.set_state(state["generator"].cpu())
    context.teacher = None
    if state["teacher"] is not None:
        context.teacher = strategy.network.frozen_copy()
        context.teacher.load(state["teacher"])
    for plugin, stored in zip(strategy.plugins, state["plugins"], strict=True):
        plugin.load_state_dict(stored)
    renamed = {_PREFIX + key: key for key in _KEYS}
    strategy.load_state_dict({renamed.get(k, k): v for k, v in state.items() if k not in _KEYS})
    objective.reset()
