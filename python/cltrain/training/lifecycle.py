"""The engine's own work around a method's hooks: building it, changing tasks, and its state."""

import copy
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import torch

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.errors import InputError
from cltrain.options import fields
from cltrain.options.run import TrainingOptions
from cltrain.options.settings import Settings
from cltrain.strategy import validation
from cltrain.strategy.base import (
    CLASSIFYING_HOOKS,
    Component,
    Strategy,
    StrategyContext,
    cross_entropy,
    declares_with,
    overrides,
    whole_model_of,
)
from cltrain.strategy.owned import frozen_attributes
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
    validation.check_plugins(strategy)
    objective = Objective(strategy)
    objective.follow_modules()
    memory, parts = strategy.memory, objective.components
    memory.keeps_logits = any(part.stores_logits for part in parts)
    memory.is_reservoir = memory.keeps_logits or any(part.stores for part in parts)
    memory.old_only = settings.config.replay_old_only and not strategy.fills_memory
    if memory.is_reservoir and strategy.fills_memory:
        raise InputError(
            f"{type(strategy).__name__} chooses by itself what the memory holds, so nothing may "
            "set `stores`. A term on memory.labels replays what it has chosen"
        )
    return objective


def _made(kind: Any, *arguments: Any) -> Any:
    component = kind(*arguments)
    if not hasattr(component, "memory"):
        raise InputError(f"{kind.__name__}.__init__ must pass its arguments on to super().__init__")
    return component


def capture_blocker(objective: Objective) -> str | None:
    """Why the method's step cannot run as a CUDA graph, or None if it can."""
    for part in objective.components:
        if part.capture_blocker is not None:
            return part.capture_blocker
        if "capture_blocker" not in vars(type(part)):
            return (
                f"{type(part).__name__} does not declare that its step can be captured. If "
                "`clkernels check --method` says that it can, set `capture_blocker = None` in the "
                "class"
            )
    return None


def can_score_ahead(objective: Objective) -> bool:
    """Whether the method has logits for a class before that class's task."""
    if objective.strategy.grows_head or objective.strategy.context.text_head is not None:
        return False
    return declares_with(objective.strategy, "forward", "joins_batches") and all(
        part.relearns_classes
        and not (part.has_class_state or overrides(part, "build_for_task", *CLASSIFYING_HOOKS))
        for part in objective.components
    )


def keeps_frozen_weights(strategy: Strategy) -> bool:
    """Whether no hook within a task could write to a frozen weight, as a moving average does."""
    return strategy.own_head or not overrides(strategy, "prepare", "record", "begin_epoch")


def enter_task(strategy: Strategy, task: Task) -> None:
    """Tells the method which classes the task has, also when a run resumes within the task."""
    context = strategy.context
    context.new_classes, context.memory.task = task.new_classes, context.tasks_done
    context.in_task = mask_of(task.classes, task.new_classes.stop, strategy.device)


def begin_task(
    objective: Objective, task: Task, optimizer: torch.optim.Optimizer, follow: Callable[[], None]
) -> None:
    """Starts a task for the method, and then for its plug-ins. `follow` updates the optimizer."""
    strategy, parts = objective.strategy, objective.components
    enter_task(strategy, task)
    grow_from_texts(strategy, task.new_classes.stop, task.new_names, optimizer)
    if any(overrides(part, "build_for_task") for part in parts):
        _build_for_task(objective)
        follow()
    strategy.begin_task(task, optimizer)
    for plugin in strategy.plugins:
        plugin.begin_task(task)
    follow()
    hooks = "record", "begin_task", "begin_epoch", "end_task"
    may_store = strategy.memory.is_reservoir or any(overrides(part, *hooks) for part in parts)
    if not strategy.fills_memory and (strategy.tasks_done or not may_store):
        _check_memory_is_filled(objective)


def begin_next_stage(strategy: Strategy, task: Task, optimizer: torch.optim.Optimizer) -> None:
    """Starts the next of the method's `later_stages`."""
    stage = strategy.later_stages()[strategy.context.stage]
    strategy.context.stage += 1
    stage.begin(task, optimizer)


def training_options(strategy: Strategy, options: TrainingOptions) -> TrainingOptions:
    """The run's options, with those that the current stage sets."""
    if not strategy.context.stage:
        return options
    stage = strategy.later_stages()[strategy.context.stage - 1]
    own: dict[str, Any] = {}
    for name in ("epochs", "lr", "weight_decay"):
        if (value := getattr(stage, name)) is not None:
            own |= {name: value, f"first_{name}": None}
    own = fields.converted(TrainingOptions, own)
    return dataclasses.replace(options, **own, steps=None if stage.epochs else options.steps)


def grow_from_texts(
    strategy: Strategy, classes: int, names: list[str], optimizer: torch.optim.Optimizer
) -> None:
    """Gives a `text_head` so many outputs, the last of which start from those names.

    Rows that waited for their task would bring later names into training, or be trained away.
    """
    texts, head = strategy.context.texts, strategy.context.text_head
    if texts is None or head is None:
        return
    if grows := head.out_features < classes:
        ck.nn.grow_linear(head, classes, optimizer)
    texts.start_rows(head, classes - len(names), names)
    if grows:
        strategy.memory.widen_logits(classes, like_others=True)
        strategy.extend_tasks(optimizer)


def _build_for_task(objective: Objective) -> None:
    objective.built_for.append(_progress(objective.strategy.context))
    for part in objective.components:
        part.build_for_task()
    objective.follow_modules()


def _check_memory_is_filled(objective: Objective) -> None:
    memory = objective.strategy.memory
    for term in objective.terms():
        if getattr(term.source, "__self__", None) is memory and memory.capacity and not len(memory):
            advice = (
                "call super().record" if memory.is_reservoir else "set `stores = True` in the class"
            )
            raise InputError(
                f"{validation.name_of(term)} replays samples, but nothing stores any: {advice}"
            )


def check_steps_are_not_needed(objective: Objective) -> None:
    """For a task without steps: refuses added terms, which would be dropped."""
    if added := objective.terms()[1:]:
        raise InputError(
            f"{type(objective.strategy).__name__} takes no training steps in this task, so it "
            f"cannot honour the term {validation.name_of(added[0])}"
        )


def end_task(objective: Objective, task: Task) -> None:
    """Ends a task for the method and its plug-ins, and keeps the method as the next teacher."""
    context = objective.strategy.context
    for part in objective.components:
        part.end_task(task)
    context.tasks_done, context.past_classes = context.tasks_done + 1, task.new_classes.stop
    context.stage = 0
    for part in objective.components:
        for name, value in _plain_figures(part).items():
            earlier = objective.figures.setdefault(name, [])
            earlier += [None] * (context.tasks_done - 1 - len(earlier)) + [value]
    if any(part.needs_teacher for part in objective.components):
        objective.follow_modules()
        _keep_as_teacher(objective.strategy)


def _plain_figures(part: Component) -> dict[str, Any]:
    """JSON has no NaN, so that becomes null."""
    figures = part.reported_figures()
    try:
        text = json.dumps(dict(figures), default=lambda tensor: tensor.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{type(part).__name__}.reported_figures must return a dict of numbers, tensors, texts "
            f"or lists, not {figures!r:.80}"
        ) from error
    return json.loads(text, parse_constant=lambda _: None)


def _keep_as_teacher(strategy: Strategy) -> Strategy:
    """A frozen copy of the method, with its network and all its modules and tensors."""
    teacher = copy.copy(strategy)
    attributes = frozen_attributes(vars(strategy), {id(strategy): teacher})
    vars(teacher).update(attributes, plugins=[], training=False)
    teacher.context = dataclasses.replace(
        strategy.context, network=teacher.network, teacher=None, teaching=None
    )
    teacher.context.whole = whole_model_of(teacher)
    strategy.context.teacher, strategy.context.teaching = teacher.network, teacher
    teacher.context.whole.follow()
    ck.nn.accelerate(teacher.context.whole.strategy)
    return teacher


def extend_tasks(
    strategy: Strategy, sizes: tuple[int, ...], tasks: int, optimizer: torch.optim.Optimizer
) -> None:
    """Makes room for more tasks than the method was built for."""
    context = strategy.context
    context.task_sizes, context.tasks = sizes, tasks
    strategy.label_loss = cross_entropy(context)
    outputs = context.past_classes if strategy.grows_head or context.text_head else sum(sizes)
    strategy.memory.widen_logits(strategy.network.grow(outputs, optimizer))
    strategy.extend_tasks(optimizer)


def _progress(context: StrategyContext) -> dict[str, tuple[int, int]]:
    classes = context.new_classes.start, context.new_classes.stop
    return {"classes": classes, "done": (context.tasks_done, context.past_classes)}


def _set_progress(context: StrategyContext, progress: dict[str, Any]) -> None:
    context.new_classes = range(*progress["classes"])
    context.tasks_done, context.past_classes = progress["done"]


def _own_state(part: Component) -> dict[str, Any]:
    if not isinstance(state := part.state_dict(), dict):
        raise InputError(f"{type(part).__name__}.state_dict must return a dict")
    return state


def state_of(objective: Objective) -> dict[str, Any]:
    """The state of the model, the method and its plug-ins, with what the engine keeps for them."""
    strategy, context = objective.strategy, objective.strategy.context
    teacher = context.teaching
    own = {_PREFIX + key if key in _KEYS else key: v for key, v in _own_state(strategy).items()}
    kept = _progress(context) | {
        "memory": context.memory.state_dict(),
        "transform": context.transform.state_dict(),
        "generator": context.generator.get_state(),
        "teacher": None if teacher is None else teacher.model.state_dict(),
        "plugins": list(map(_own_state, strategy.plugins)),
    }
    model, teachers_own = strategy.model.state_dict(), None
    # Otherwise the teacher is a copy of the method with other weights in its model.
    if teacher and (overrides(strategy, "forward") or _shapes(kept["teacher"]) != _shapes(model)):
        modules, progress = teacher.context.whole.owned_state(), _progress(teacher.context)
        teachers_own = {"state": _own_state(teacher), "modules": modules, "progress": progress}
    owned = {
        "built_for": objective.built_for,
        "stage": context.stage,
        "modules": context.whole.owned_state(),
        "trains": {name: param.requires_grad for name, param in context.whole.named_parameters()},
        "teacher": teachers_own,
        "figures": objective.figures,
    }
    return {"model": model, "strategy": kept | own, "owned": owned}


def _shapes(state: Any) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def load_state(objective: Objective, state: dict[str, Any]) -> None:
    """The inverse of `state_of`. The method grows task by task, and is copied as the teacher."""
    strategy, context = objective.strategy, objective.strategy.context
    kept, owned = state["strategy"], state["owned"]

    def build_before(task: float) -> None:
        for progress in owned["built_for"][len(objective.built_for) :]:
            if progress["done"][0] < task:
                _set_progress(context, progress)
                _build_for_task(objective)

    if (teachers := owned["teacher"]) is not None:
        build_before(kept["done"][0])
        teacher = context.teaching or _keep_as_teacher(strategy)
        _set_progress(teacher.context, teachers["progress"])
        _load(teacher, kept["teacher"], [teachers["state"]], teachers["modules"])
        teacher.context.whole.eval().requires_grad_(False)
    build_before(torch.inf)
    _set_progress(context, kept)
    context.stage = owned["stage"]
    context.memory.load_state_dict(kept["memory"])
    context.transform.load_state_dict(kept["transform"])
    context.generator.set_state(kept["generator"].cpu())
    renamed = {_PREFIX + key: key for key in _KEYS}
    own = {renamed.get(key, key): value for key, value in kept.items() if key not in _KEYS}
    _load(strategy, state["model"], [*kept["plugins"], own], owned["modules"])
    for name, param in context.whole.named_parameters():
        param.requires_grad_(owned["trains"].get(name, param.requires_grad))
    if teachers is None and kept["teacher"] is not None:
        _keep_as_teacher(strategy).network.load(kept["teacher"])
    objective.figures = copy.deepcopy(owned["figures"])


def _load(
    strategy: Strategy, model: dict[str, Any], states: list[Any], modules: dict[str, Any]
) -> None:
    # `load_state_dict` may read the model's weights, and may also add layers to it.
    strategy.network.load(model, strict=False)
    strategy.context.whole.resize_owned(modules)  # A teacher's may be smaller than the method's.
    for part, state in zip([*strategy.plugins, strategy], states, strict=True):
        part.load_state_dict(state)
    strategy.network.load(model)
    strategy.context.whole.load_owned(modules)
