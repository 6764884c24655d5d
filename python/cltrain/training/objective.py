"""A step's loss: drawing the batches of a method's terms, passing them, and adding the terms up."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.data.samples import Samples
from cltrain.errors import InputError
from cltrain.models.network import Network, Outputs
from cltrain.strategy import validation
from cltrain.strategy.base import Component, Strategy, declares_with, outputs_of, overrides
from cltrain.strategy.step import Step, assembled
from cltrain.strategy.terms import Batch, LossTerm, Pick, Source, all_samples, new_samples

_UNCHANGED = nullcontext()


class Loss(NamedTuple):
    """The result of one forward pass over a step's batches."""

    total: Tensor
    logits: Tensor
    """Those of this rank's new samples."""
    parts: Sequence[Tensor] = ()
    """Under --accumulate, those logits for each of the step's parts."""


class Objective:
    """Computes the loss of a method with its plug-ins. The `Stepper` calls `draw`, then `loss`."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.ranks = strategy, strategy.ranks
        self.components: list[Component] = [strategy, *strategy.plugins]
        self.built_for: list[dict[str, Any]] = []
        """The run's progress at each call of `build_for_task`."""
        self.figures: dict[str, list[Any]] = {}
        """What `reported_figures` gave after each task."""
        # One pass over all batches is quicker, but `forward` is promised each batch as drawn.
        self._may_join = declares_with(strategy, "forward", "joins_batches")
        self._has_own_forward = overrides(strategy, "forward")
        self._norms, self._terms_are_checked = BatchStatistics(strategy.network), False

    def follow_modules(self) -> None:
        """Finds the method's modules again, after a hook that may have changed them."""
        self.strategy.context.whole.follow()
        if self._has_own_forward:
            ck.nn.accelerate(self.strategy.context.whole)
        self._terms_are_checked = False
        if _with_statistics(self.strategy.model) != list(self._norms.layers):
            self._norms = BatchStatistics(self.strategy.network)

    def terms(self) -> list[LossTerm]:
        """The main term, and then those that the method and its plug-ins add."""
        strategy = self.strategy
        terms = validation.checked_terms(strategy, "main_term", [strategy.main_term()])
        for part in self.components:
            terms += validation.checked_terms(part, "terms", part.terms())
        if not self._terms_are_checked:
            for term in terms:
                validation.check_term(term)
            self._terms_are_checked = True
        strategy.memory.expect([term.source for term in terms])
        return terms

    def graph_key(self) -> Hashable:
        """Within a task, steps with one key and one batch size launch the same kernels."""
        memory = self.strategy.memory
        drawable = memory.is_reservoir and memory.buffer.available(memory.replay_size)
        return (
            self.strategy.context.stage,
            drawable,
            *(part.graph_key() for part in self.components),
        )

    def draw(self, inputs: Tensor, labels: Tensor, queries: Tensor | None = None) -> Step:
        """Draws the step's batches around the new samples, which always come first."""
        strategy, new, terms = self.strategy, Pick(inputs, None, labels, labels), self.terms()
        sources = dict.fromkeys([term.source for term in terms])
        picks: dict[Source, list[Pick]] = {
            source: drawn
            for source in sources
            if source is not all_samples and source is not new_samples and (drawn := source(new))
        }
        # A batch that starts with the new samples, as ER's does, serves their terms too.
        first = next((source for source, drawn in picks.items() if drawn[0] is new), new_samples)
        picks = {first: [new]} | picks
        shares = (
            first is new_samples or new_samples not in sources or self.ranks.can_share(len(labels))
        )
        batches, shown = assembled(picks, strategy.transform, self.ranks, shares=shares)
        step = strategy.prepare(Step(Samples(inputs, labels, queries), batches, shown, terms))
        if not isinstance(step, Step):
            raise InputError(f"{type(strategy).__name__}.prepare must return the step")
        reads_features = self._has_own_forward or any(term.reads_features for term in terms)
        strategy.network.reads_features = reads_features
        if (teacher := strategy.context.teaching) is None:
            return step
        teacher.network.reads_features = reads_features
        with torch.no_grad():
            plain = step.with_each_batch(noise=[None] * len(step.batches))
            return step.with_each_batch(teacher=self._outputs(teacher, plain, self._may_join))

    def loss(self, step: Step) -> Loss:
        """Changes no state of the method, so it may be called again at other weights."""
        with self.segments(step):
            outputs = self._outputs(self.strategy, step, self._joins(step))
        views = dict(
            zip(step.batches, zip(step.batches.values(), outputs, strict=True), strict=True)
        )
        new = len(range(len(step.stored))[self.ranks.share]) if step.is_shared else len(step.stored)
        values = []
        for term in step.terms:
            if term.source is all_samples and all_samples not in views:
                views[all_samples] = _as_one(step), Outputs.joined(outputs)
            elif term.source is new_samples and new_samples not in views:
                views[new_samples] = _first_rows(step, outputs[0], new)
            if (view := views.get(term.source)) is not None:
                values.append(self._value(term, *view))
        logits = outputs[0].logits
        total = sum(values[1:], values[0]) if values else 0
        if not isinstance(total, Tensor):  # no term has anything to say yet
            total = 0 * logits.sum()
        return Loss(total, logits if logits.shape[0] == new else logits[:new])

    def segments(self, step: Step) -> AbstractContextManager[None]:
        """The context of the step's passes. Its backward pass needs it too, because a model with
        activation checkpointing repeats the forward pass there."""
        if self._norms.layers and self._joins(step):
            return ck.nn.batch_segments(self._norms.layers, step.sizes())
        return _UNCHANGED

    def new_samples_loss(self, step: Step, logits: Tensor) -> Tensor:
        """The cross-entropy of the new samples alone."""
        labels, loss = step.stored.labels, self.strategy.label_loss.loss
        if not step.is_shared:
            return loss(labels, logits)
        return self.ranks.weight(len(labels)) * loss(labels[self.ranks.share], logits)

    def _joins(self, step: Step) -> bool:
        """Whether the step's batches go through the model in one pass."""
        if len(step.batches) == 1 or not self._may_join:
            return False
        return not self._norms.layers or self._norms.can_keep_apart(step.sizes())

    def _value(self, term: LossTerm, batch: Batch, outputs: Outputs) -> Any:
        value: Any = term.loss(batch, outputs)
        if type(value) is not Tensor or value.dim():
            value = _checked_value(term, value)
        if batch.whole is None:
            return value
        # This rank's mean is weighted so that the ranks' average is the mean over all samples.
        return len(batch.labels) * self.ranks.count / batch.whole * value

    def _outputs(self, strategy: Strategy, step: Step, together: bool) -> list[Outputs]:
        passed = _with_autocast if self._has_own_forward else outputs_of
        with strategy.network.in_step:
            if together and len(step.batches) > 1:
                return passed(strategy, _as_one(step, labelled=False)).split(step.sizes())
            return [passed(strategy, batch) for batch in step.batches.values()]


def _with_autocast(strategy: Strategy, batch: Batch) -> Outputs:
    """The network has an autocast of its own, but a method's `forward` may call other modules."""
    if (dtype := strategy.network.dtype) is torch.float32:
        return outputs_of(strategy, batch)
    with torch.autocast(strategy.device.type, dtype, cache_enabled=False):
        return Outputs(*(part.float() for part in outputs_of(strategy, batch)))


def _as_one(step: Step, *, labelled: bool = True) -> Batch:
    """All of a step's batches as one."""
    first, *others = batches = list(step.batches.values())
    if not others:
        return first
    queries = None if first.queries is None else torch.cat([b.queries for b in batches])  # type: ignore[misc]
    if not labelled:
        return Batch(step.inputs, None, None, None, queries, first.noise)  # type: ignore[arg-type]
    labels = torch.cat([batch.labels for batch in batches])
    teacher = first.teacher and Outputs.joined([b.teacher for b in batches if b.teacher])
    whole = first.whole and sum(batch.whole or 0 for batch in batches)
    return Batch(step.inputs, labels, labels, teacher, queries, first.noise, whole, first.drawn)


def _first_rows(step: Step, outputs: Outputs, count: int) -> tuple[Batch, Outputs]:
    """The new samples, out of a first batch that goes on with replayed ones."""
    batch = next(iter(step.batches.values()))
    sizes, labels = [count, len(batch.labels) - count], batch.labels[:count]
    teacher = batch.teacher and batch.teacher.split(sizes)[0]
    queries = None if batch.queries is None else batch.queries[:count]
    whole = batch.whole and len(step.stored)
    new = Batch(
        batch.inputs[:count], labels, labels, teacher, queries, batch.noise, whole, batch.drawn
    )
    return new, outputs.split(sizes)[0]


def _checked_value(term: LossTerm, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(())
    if isinstance(value, int | float) and value == 0:
        return value
    found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise InputError(
        f"{validation.name_of(term)} must return a scalar tensor, such as the mean over the batch, "
        f"not {found}"
    )


_LAYERS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


class BatchStatistics:
    """The layers of a network that keep statistics of a batch. The `Objective` asks it each step.

    A joined pass equals separate ones only if each such layer is one of torch's BatchNorm layers,
    runs once in a pass, and gets one row for each sample. Passes of two sizes show that.
    """

    def __init__(self, network: Network) -> None:
        self.layers = nn.ModuleList(_with_statistics(network.model))
        self._least_size = math.inf
        if not self.layers or any(type(layer) not in _LAYERS for layer in self.layers):
            return
        for inputs in (network.example, torch.cat([network.example] * 2)):
            shapes = _shapes(network.model, inputs, self.layers)
            if any([shape[0] for shape in calls] != [len(inputs)] for calls in shapes):
                return
        # A lone sample may give a channel one value. `Network` treats its pass specially.
        self._least_size = 2 if any(calls[0][2:].numel() == 1 for calls in shapes) else 1

    def can_keep_apart(self, sizes: Sequence[int]) -> bool:
        """Whether batches of these sizes may share a pass within `ck.nn.batch_segments`."""
        return min(sizes) >= self._least_size


def _with_statistics(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "running_mean")]


@torch.no_grad()
def _shapes(model: nn.Module, inputs: Tensor, layers: nn.ModuleList) -> list[list[torch.Size]]:
    """For each layer, the shape of its output in each of its calls."""
    shapes: dict[nn.Module, list[torch.Size]] = {layer: [] for layer in layers}

    def note(layer: nn.Module, _: Any, output: Tensor) -> None:
        shapes[layer].append(output.shape)

    modes = [(module, module.training) for module in model.modules()]
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        model.eval()(inputs)
    for module, training in modes:
        module.training = training
    return list(shapes.values())
