"""The base classes of methods and plug-ins, and what the engine gives them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from clkernels.objective import NegativeEntropy
from cltrain.data.augment import Transform
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.distributed import Ranks
from cltrain.errors import InputError
from cltrain.features.passes import Passes
from cltrain.models.network import Network, Outputs
from cltrain.models.text_tower import TextTower
from cltrain.strategy.cache import Cache
from cltrain.strategy.memory import Memory
from cltrain.strategy.owned import WholeModel
from cltrain.strategy.predicting import COSINE_SCALE, Classes, best_within, nearest_within
from cltrain.strategy.step import Step
from cltrain.strategy.terms import Batch, LossTerm, PerTaskHeads, from_targets, new_samples

CLASSIFYING_HOOKS = "scores", "predict", "vertices"


class Component:
    """The declarations and hooks of both `Strategy` and `Plugin`.

    The engine does its own work around each hook. So an override needs `super()` only to keep what
    a parent method does there. The engine also follows every module and parameter that an attribute
    holds: to the device, into train and eval mode, the optimizer, the teacher and the checkpoint.
    """

    @dataclass(frozen=True)
    class Options:
        """Each field becomes a flag, and the docstring below it becomes the flag's help."""

    options: Any
    name: ClassVar[str]
    """What the command line calls a built-in one."""
    training = False
    """Whether `forward` computes a training step, and not a prediction or the teacher's pass."""
    pretrained_defaults: ClassVar[Mapping[str, Any]] = {}
    """Its own options, or the run's, for a pretrained model whose backbone hardly moves."""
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

    A class runs eagerly unless its own body sets this to None.
    """
    ops: Sequence[str] = ()
    """The ops that a built-in one calls, which a run on a GPU checks first."""

    def terms(self) -> list[LossTerm]:
        """The terms that it adds to the main term of the loss."""
        return []

    def parameters(self) -> list[Tensor]:
        """Tensors to train that no attribute holds directly, or in a list, tuple or dict."""
        return []

    def build_for_task(self) -> None:
        """Called before each `begin_task`, to add the task's modules.

        When a checkpoint is loaded, it is called again for each task, before any weights are read.
        """

    def reported_figures(self) -> Mapping[str, Any]:
        """Called after `end_task`. What it returns goes to `method_figures` in `results.json`."""
        return {}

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
        """All that it keeps beside its modules and parameters, as tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned, with its tensors on the run's device."""


def owner_of(component: object, hook: str) -> type:
    """The class whose body defines the hook that the engine would call."""
    return next((kind for kind in type(component).__mro__ if hook in vars(kind)), Component)


def overrides(component: object, *hooks: str) -> bool:
    """Whether any of the hooks comes from a subclass of `Strategy` or `Plugin`."""
    return any(owner_of(component, hook) not in (Component, Strategy, Plugin) for hook in hooks)


def declares_with(component: object, hook: str, declaration: str) -> bool:
    """Whether the class that defines the hook sets that too, which a later override cancels."""
    return bool(vars(owner_of(component, hook)).get(declaration))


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
    texts: TextTower | None = None
    """The text tower of a vision-language model, if the classes have names in words."""
    text_head: nn.Linear | None = None
    """The model's head, if it grows before each task by rows that start from the text vectors."""
    class_names: Sequence[str] = ()
    """By label, while the run trains. Use later tasks' only to refuse a run early."""
    new_classes: range = range(0)
    """The classes that the current task is the first to have."""
    in_task: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))
    """For each class so far, whether the current task has it. It is on the run's device."""
    tasks_done: int = 0
    past_classes: int = 0
    stage: int = 0
    """Which of the method's `later_stages` is training, from 1. At any other time it is 0."""
    teacher: Network | None = None
    """The network as the last task left it, if the method or a plug-in needs a teacher."""
    teaching: "Strategy | None" = None
    """The whole method as it was then, whose `forward` gives `batch.teacher`."""
    whole: WholeModel = field(init=False)
    """The model and the method's own modules as one module, such as for measuring a Fisher."""
    optimizer: torch.optim.Optimizer = field(init=False)
    """From the first task on. Each group has the step's `lr`, which in a graph is a tensor."""
    frozen_features: Cache[Tensor] | None = None
    """The features of stored samples, while nothing but the model's head can change."""
    passes: Passes = field(default_factory=Passes)
    """Gives passes outside a step their precision, and frozen networks their stored features."""


@dataclass(frozen=True)
class Stage:
    """More training within a task, by the run's own loop and with the schedule begun anew.

    Args:
        begin: `begin(task, optimizer)` is called before the stage's first step, as `begin_task` is.
        epochs, lr, weight_decay: stand in for the run's, where they are given.
    """

    begin: Callable[[Task, torch.optim.Optimizer], None]
    epochs: int | None = None
    lr: float | None = None
    weight_decay: float | None = None


FEATURE_BATCH = 256


class Strategy(Component):
    """A continual-learning method. By itself it is fine-tuning; a subclass overrides what differs.

    In each step the engine draws the batches of the terms and calls `prepare`. It then calls
    `forward`, the terms and `adjust_gradients`, more than once under refresh learning, so those
    must change no state. After the optimizer's step it calls `record`.

    Attributes:
        options: an instance of the class's `Options`.
        model: the torch module that is trained.
        memory: the replay memory. Its `labels`, `logits` and `joined` are sources for terms.
        device: where the model and the batches are.
        label_loss: the run's cross-entropy, as `label_loss.loss(labels, logits)`.
        network: the model with its head and features: `network(inputs)` gives `Outputs`.
        transform: makes model inputs of stored samples, as in `transform.plain(samples.inputs)`.
        context: the run's progress, its task sizes and the method's random generator.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Options of the run whose usual defaults do not suit it, such as {"optimizer": "adam"}."""
    accepts: ClassVar[Sequence[str]] = ("pronc", "cpr")
    """The built-in plug-ins that --add may give it."""
    fills_memory = False
    """Whether it chooses by itself what the memory holds, so that no reservoir may add to it."""
    balances_memory: ClassVar[bool] = False
    """Whether it also keeps to `memory.room`, and so honours --buffer-per-class."""
    has_softmax: ClassVar[bool] = True
    """Whether its main term is a cross-entropy, which --heads per-task can confine to a task."""
    grows_head: ClassVar[bool] = False
    """Whether the model starts with outputs for the first task alone."""
    own_head: ClassVar[bool] = False
    """Whether it puts a head of its own on the model's features."""
    temporary_head: ClassVar[bool] = False
    """Whether no prediction reads its `own_head`, so that --weight-decay cannot harm old tasks."""
    starts_from_texts: ClassVar[bool] = True
    """Whether a vision-language model's head is a `context.text_head`, and not a random one."""
    needs_text_tower: ClassVar[bool] = False
    """Whether it refuses a run that has no `context.texts`."""
    takes_texts: ClassVar[bool] = True
    """Whether it can learn from texts, and so needs neither a ViT nor changed images."""
    takes_terms: ClassVar[bool] = False
    """Whether it is defined by `cltrain.run(terms=...)`."""
    joins_batches: ClassVar[bool] = True
    """Set beside a `forward` that may get a step's batches as one, without labels or `drawn`."""
    predicts_by_scores: ClassVar[bool] = True
    """Set beside a `predict` that gives the class with the highest of `scores`."""

    def __init__(self, context: StrategyContext, options: Any) -> None:
        self.context = context
        self.options = options
        self.network = context.network
        self.model = context.network.model
        self.transform = context.transform
        self.memory = context.memory
        self.ranks = context.ranks
        self.device = context.network.example.device
        self.label_loss = cross_entropy(context)
        self.plugins: list[Plugin] = []
        context.whole = whole_model_of(self)

    @property
    def tasks_done(self) -> int:
        """How many tasks have been learned."""
        return self.context.tasks_done

    @property
    def past_classes(self) -> int:
        """How many classes the earlier tasks had. They are the classes below this number."""
        return self.context.past_classes

    @property
    def seen_classes(self) -> int:
        """How many classes there have been, with the current task's."""
        return self.context.new_classes.stop

    # The loss.

    def main_term(self) -> LossTerm:
        """The first term of the loss: by default, the cross-entropy on the new samples."""
        return from_targets(self.label_loss, new_samples)

    def forward(self, batch: Batch) -> Outputs:
        """The model's outputs for a batch: in a step, for the teacher, and for predictions."""
        return self.network(batch.inputs)

    # A step.

    def prepare(self, step: Step) -> Step:
        """Called once in a step, before the loss. Draw here whatever else is random."""
        return step

    def adjust_gradients(self, step: Step, scale: float | Tensor) -> Tensor | None:
        """Called after each backward pass of `scale` times the loss, to change `.grad`.

        It returns what that adds to the loss, or None.
        """
        return None

    def record(self, step: Step, logits: Tensor) -> None:
        """Called after a step, with the new samples' logits from before it. It stores them."""
        self.memory.offer(step, logits)

    # A task.

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        """Called before a task's first step."""

    def training_samples(self, task: Task) -> Samples:
        """The samples that the task's epochs go through. It is called again for each stage."""
        return task.train

    def later_stages(self) -> Sequence[Stage]:
        """The training that follows the task's first, before `end_task`. See `context.stage`."""
        return ()

    def rate_factors(self) -> list[tuple[Sequence[Tensor], float]]:
        """Groups of parameters, each with a factor on its rate. They are read in each task."""
        return []

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        """Called before each epoch, and again if a run resumes within that epoch."""

    def extend_tasks(self, optimizer: torch.optim.Optimizer) -> None:
        """Called after the model's head has grown: for --continue-from, or as a `text_head`."""

    # Predictions.

    def scores(self, outputs: Outputs) -> Tensor:
        """[batch, classes], in which a sample's highest score is its predicted class."""
        vertices = self.vertices()
        return outputs.logits if vertices is None else ck.etf_logits(outputs.features, vertices)

    def predict(self, outputs: Outputs, allowed: Sequence[Classes]) -> list[Tensor]:
        """Each sample's class among each set of allowed classes. Prefer to override `scores`."""
        if not overrides(self, "scores") and (vertices := self.vertices()) is not None:
            return nearest_within(outputs.features, vertices, allowed)  # without storing the scores
        return best_within(self.scores(outputs), allowed)

    def outputs(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        """The outputs for stored samples, batch by batch, in eval mode and without augmentation."""
        self.context.whole.eval()
        if (cache := self.context.frozen_features) is None:
            return self._passed(samples, batch_size)
        features = cache.get(samples, lambda new: self._frozen_features(new, batch_size))
        return map(self.network.from_features, features.split(batch_size))

    def _frozen_features(self, samples: Samples, batch_size: int) -> Tensor:
        self.context.whole.eval()
        shared = self.ranks.can_share(len(samples))
        own = samples[self.ranks.share] if shared else samples
        features = self.context.passes.features(self.network, self.transform, own, batch_size)
        return self.ranks.whole(features, len(samples)) if shared else features

    def _scored(self, batch: Batch) -> Outputs:
        with self.context.passes.scoring(self.context.whole, self.device):
            return outputs_of(self, batch).widened()

    def _passed(self, samples: Samples, batch_size: int) -> Iterator[Outputs]:
        count, shared = len(samples), self.ranks.can_share(len(samples))
        batches = (samples[self.ranks.share] if shared else samples).batches(batch_size)
        parts = (
            self._scored(Batch.unlabelled(self.transform.plain(inputs), *queries))
            for inputs, _, *queries in batches
        )
        if shared:
            whole = (self.ranks.whole(column, count) for column in Outputs.joined(list(parts)))
            yield from Outputs(*whole).split(batch_size)
        else:
            yield from parts

    @torch.no_grad()
    def features(self, samples: Samples) -> Tensor:
        """The features of stored samples, such as `task.train`: [samples, width]."""
        if not overrides(self, "forward"):
            self.network.feature_width()
        self.context.whole.follow()
        with self.context.whole.keeping_modes():
            return torch.cat([outputs.features for outputs in self.outputs(samples, FEATURE_BATCH)])

    # What the results report.

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        """The loss whose forgetting --analyze explains."""
        return self.label_loss.loss(labels, outputs.logits)

    def coverage(self) -> dict[str, str]:
        """For a method that measures curvature, the kind that each parameter has."""
        return {}


class Plugin(Component):
    """Adds terms to any method, and may take over its predictions. `--add` names one.

    It reads its host as `self.strategy`, and sets none of the host's attributes. What it needs, it
    declares, as in `needs_teacher = True` or `stores = True`. Its hooks run after the host's.
    """

    predicts_by_scores: ClassVar[bool] = True
    """As `Strategy.predicts_by_scores`."""

    def __init__(self, strategy: Strategy, options: Any) -> None:
        self.strategy = strategy
        self.options = options
        self.memory = strategy.memory

    def begin_task(self, task: Task) -> None:
        """Called before a task's first step."""

    def classifies(self) -> bool:
        """Whether its predictions replace the host's, in this task or a later one."""
        return overrides(self, *CLASSIFYING_HOOKS)

    def scores(self, outputs: Outputs) -> Tensor | None:
        """As `Strategy.scores`, or None to leave the predictions to the host."""
        vertices = self.vertices()
        return None if vertices is None else ck.etf_logits(outputs.features, vertices)

    def predict(self, outputs: Outputs, allowed: Sequence[Classes]) -> list[Tensor] | None:
        """As `Strategy.predict`, or None to leave the predictions to the host."""
        if not overrides(self, "scores") and (vertices := self.vertices()) is not None:
            return nearest_within(outputs.features, vertices, allowed)
        return None if (scores := self.scores(outputs)) is None else best_within(scores, allowed)


def cross_entropy(context: StrategyContext) -> NegativeEntropy:
    """The run's cross-entropy: under one softmax, or under one for each task."""
    device = context.network.example.device
    return PerTaskHeads(context.task_sizes, device) if context.own_heads else NegativeEntropy()


def whole_model_of(strategy: Strategy) -> WholeModel:
    """The module whose logits are those that the method trains on the current task."""

    def logits(inputs: Tensor) -> Tensor:
        context, batch = strategy.context, Batch.unlabelled(inputs)
        with context.whole.keeping_modes():
            strategy.training = True
            logits = outputs_of(strategy, batch).logits
            if torch.is_grad_enabled() and not logits.requires_grad:
                strategy.model.training = True  # `forward` may go by this flag instead.
                logits = outputs_of(strategy, batch).logits
        if not context.own_heads:
            return logits
        in_task = F.pad(context.in_task, (0, logits.shape[1] - len(context.in_task)))
        return logits.masked_fill(~in_task, -torch.inf)

    return WholeModel(lambda: (strategy, *strategy.plugins), logits)


def outputs_of(strategy: Strategy, batch: Batch) -> Outputs:
    """Calls the method's `forward`, and refuses a result of the wrong type."""
    if not isinstance(outputs := strategy.forward(batch), Outputs):
        raise InputError(
            f"{type(strategy).__name__}.forward must return cltrain.Outputs(logits, features), not "
            f"{type(outputs).__name__}"
        )
    return outputs


def predictions(strategy: Strategy, outputs: Outputs, allowed: Sequence[Classes]) -> list[Tensor]:
    """Those of the first plug-in that makes any, or else the method's own."""
    for plugin in strategy.plugins:
        if (classes := plugin.predict(outputs, allowed)) is not None:
            return classes
    return strategy.predict(outputs, allowed)


def has_scores(strategy: Strategy) -> bool:
    """Whether the predictions follow from scores. A user's own `predict` need not have any."""
    parts = strategy, *strategy.plugins
    return all(declares_with(part, "predict", "predicts_by_scores") for part in parts)


def scores_of(strategy: Strategy, outputs: Outputs) -> Tensor:
    """The scores behind `predictions`, for the classes that have been learned, as logits."""
    classes = strategy.past_classes
    if not has_scores(strategy):
        (best,) = predictions(strategy, outputs, [range(classes)])
        return (best[:, None] == torch.arange(classes, device=best.device)).float().log()
    offered = ((plugin, plugin.scores(outputs)) for plugin in strategy.plugins)
    part, scores = next(
        ((plugin, scores) for plugin, scores in offered if scores is not None), None
    ) or (strategy, strategy.scores(outputs))
    are_cosines = part.vertices() is not None and not overrides(part, "scores")
    return scores[:, :classes] * (COSINE_SCALE if are_cosines else part.score_scale)
