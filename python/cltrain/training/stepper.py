"""Taking a method's steps with an optimizer, with or without refresh learning."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from cltrain.data.tasks import Task
from cltrain.distributed import Pass, Ranks
from cltrain.options.settings import Settings
from cltrain.strategy.base import overrides
from cltrain.strategy.fisher import fisher_batches
from cltrain.strategy.step import Step
from cltrain.training import lifecycle, optimizers
from cltrain.training.objective import Loss, Objective


class Stepper:
    """Takes one training step at a time. The loop in `training` calls it, or a graph replays it."""

    def __init__(
        self, objective: Objective, settings: Settings, backbone: list[Tensor], seed: int
    ) -> None:
        """`backbone` holds the weights before the head that the model had before the method."""
        self.objective, self.strategy, self.backbone = objective, objective.strategy, backbone
        self.added_join_backbone = False
        """Whether layers that the method adds to the model take --backbone-lr too."""
        self.tracker: ck.analysis.ForgettingTracker | None = None
        self.steps = 0
        self.config, self.natural = settings.config, settings.natural
        self.fisher_generator = torch.Generator().manual_seed(seed + 1)
        self.optimizer = optimizers.build(self.strategy, settings, self.fisher_generator)
        self.strategy.context.optimizer = self.optimizer
        self.scaler = None
        if settings.config.precision == "fp16":
            self.scaler = torch.amp.GradScaler(self.strategy.device.type)
        self._averaging: Callable[[Pass], Tensor] = Ranks().averaging([])
        self._params: dict[str, Tensor] = {}
        self._trained: list[Tensor] = []
        self._follow_modules()

    def parameters(self) -> list[Tensor]:
        """All that the optimizer trains."""
        return self._trained

    def _follow_modules(self) -> None:
        """Brings the optimizer and its curvature up to date with the method's parameters."""
        self.objective.follow_modules()
        strategy, before, earlier = self.strategy, set(self._trained), self._params
        self._trained = optimizers.parameters(strategy)
        self._params = dict(strategy.context.whole.named_parameters())
        backbone, gone = self.backbone, before - set(self._trained)
        if self.added_join_backbone and self.config.backbone_lr is not None:
            backbone = strategy.network.backbone_parameters()
        optimizers.regroup(self.optimizer, strategy, backbone, self.config.backbone_lr, gone)
        if replaced := [n for n, param in earlier.items() if self._params.get(n) is not param]:
            self._forget_curvature(replaced)

    def _forget_curvature(self, names: list[str]) -> None:
        if isinstance(self.optimizer, ck.optim.NaturalGradient):
            self.optimizer.forget(names)

    def begin_task(self, task: Task) -> None:
        """Starts a task for the method."""
        lifecycle.begin_task(self.objective, task, self.optimizer, self._follow_modules)

    def begin_next_stage(self, task: Task) -> None:
        """Starts a later stage of the task, in which other parameters may train."""
        lifecycle.begin_next_stage(self.strategy, task, self.optimizer)
        self._follow_modules()

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        """The method may freeze or thaw parameters here."""
        if not overrides(self.strategy, "begin_epoch"):
            return
        before = {param for param in self._trained if param.requires_grad}
        self.strategy.begin_epoch(epoch, epochs)
        self._follow_modules()
        if {param for param in self._trained if param.requires_grad} - before:
            optimizers.start_momentum(self.optimizer)
            self._averaging = self.strategy.ranks.averaging(self._trained)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Surrounds one task's steps. Parameters may grow between tasks, but not within it."""
        self.strategy.context.whole.train()
        optimizers.start_momentum(self.optimizer)
        alone = self._averaging
        self._averaging = self.strategy.ranks.averaging(self.parameters())
        try:
            yield
        finally:
            self._averaging = alone
            self.zero_grad()

    def step(self, *columns: Tensor) -> Tensor:
        """Takes a step on one batch of `Samples.batches`, and returns its loss."""
        loss = self.device_step(*columns)
        self.steps += 1
        return loss

    def device_step(self, *columns: Tensor) -> Tensor:
        """The part of a step that a CUDA graph can replay: all but counting it."""
        for _ in range(1, self.config.steps_per_batch):
            with self.strategy.memory.closed():
                self._learn(columns)
        return self._learn(columns)

    def _learn(self, columns: tuple[Tensor, ...]) -> Tensor:
        whole = self.config.accumulate == 1
        step = self.objective.draw(*columns) if whole else self._drawn_in_parts(columns)
        if self.tracker is not None:
            with ck.analysis.FlopCounter.paused():
                self.tracker.before_step()
        loss = self.descend(step)
        if self.tracker is not None:
            with ck.analysis.FlopCounter.paused():
                self.tracker.after_step()
        if whole:
            self.strategy.record(step, loss.logits.detach())
        for part, logits in zip(step.parts, loss.parts, strict=True):
            self.strategy.record(part, logits)
        return loss.total.detach()

    def _drawn_in_parts(self, columns: tuple[Tensor, ...]) -> Step:
        count = min(self.config.accumulate, math.ceil(len(columns[0]) / self.config.batch_size))
        batches = zip(*(column.tensor_split(count) for column in columns), strict=True)
        parts = [self.objective.draw(*batch) for batch in batches]
        return parts[0]._replace(parts=parts)

    def graph_key(self) -> Hashable:
        """Within a task, steps with one key and one batch size launch the same kernels."""
        return self.objective.graph_key()

    def generators(self) -> list[torch.Generator]:
        """The generators that a step draws from, besides torch's default one."""
        added = (g for part in self.objective.components for g in part.generators())
        return [self.strategy.transform.generator, *added]

    def descend(self, step: Step) -> Loss:
        """Computes the gradient and moves the weights."""
        loss = self.backward(step)
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return loss

    def backward(self, step: Step) -> Loss:
        """Leaves the method's whole gradient in `.grad`, with its adjustments."""
        loss = self.differentiate(step, lambda _, loss: loss.total)
        scale = 1.0 if self.scaler is None else self.scaler.scale(loss.logits.new_ones(()))
        added = self.strategy.adjust_gradients(step, scale)
        if self.config.clip_norm is not None:
            optimizers.clip_gradients(self.parameters(), scale * self.config.clip_norm)
        return loss if added is None else loss._replace(total=loss.total.detach() + added)

    def differentiate(self, step: Step, value_of: Callable[[Step, Loss], Tensor]) -> Loss:
        """Leaves the gradient of that value in `.grad`, scaled under fp16."""
        self.zero_grad()
        if not step.parts:
            return self._add_gradient(step, value_of, 1)
        samples, total, logits = sum(len(part.stored) for part in step.parts), [], []
        for part in step.parts:
            loss = self._add_gradient(part, value_of, share := len(part.stored) / samples)
            total.append(share * loss.total.detach())
            logits.append(loss.logits.detach())
        return Loss(torch.stack(total).sum(), logits[0], logits)

    def _add_gradient(
        self, step: Step, value_of: Callable[[Step, Loss], Tensor], weight: float
    ) -> Loss:
        losses = []

        def compute() -> Tensor:
            losses.append(self.objective.loss(step))
            return value_of(step, losses[0])

        value = self._averaging(compute)
        value = value if weight == 1 else weight * value
        with self.objective.segments(step):
            (value if self.scaler is None else self.scaler.scale(value)).backward()
        return losses[0]

    def zero_grad(self) -> None:
        """Drops the gradients, in a tenth of the time that the optimizer's own method takes."""
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                param.grad = None

    def end_task(self, task: Task) -> None:
        """Adds the task to the optimizer's curvature, and ends it for the method."""
        if self.natural is not None and isinstance(self.optimizer, ck.optim.NaturalGradient):
            most = self.natural.fisher_samples
            with fisher_batches(self.strategy, task, most, self.fisher_generator) as batches:
                self.optimizer.update_curvature(batches)
        lifecycle.end_task(self.objective, task)
        self._follow_modules()

    def coverage(self) -> dict[str, dict[str, str]]:
        """For each part that measures curvature, the kind that each parameter has."""
        natural = isinstance(self.optimizer, ck.optim.NaturalGradient) and self.optimizer.coverage()
        parts = {"method": self.strategy.coverage(), "natural": natural}
        return {part: kinds for part, kinds in parts.items() if kinds}

    @property
    def outermost(self) -> torch.optim.Optimizer:
        """The optimizer whose state includes that of any other."""
        return self.optimizer

    def state_dict(self) -> dict[str, Any]:
        """Its own state, with the model's and the method's."""
        return lifecycle.state_of(self.objective) | {
            "added_join_backbone": self.added_join_backbone,
            "optimizer": optimizers.state_of(self.outermost),
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "steps": self.steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        lifecycle.load_state(self.objective, state)
        self.added_join_backbone = state["added_join_backbone"]
        self._follow_modules()
        optimizers.load_state(self.outermost, state["optimizer"])
        if self.scaler is not None:
            self.scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]

    def broadcast_state(self) -> None:
        """Gives every rank the first rank's state, since rounding may have made them differ."""
        if (ranks := self.strategy.ranks).count > 1:
            self.load_state_dict(ranks.first(self.state_dict(), self.strategy.device))


class RefreshStepper(Stepper):
    """A `Stepper` whose steps unlearn the batch before they learn it."""

    def __init__(
        self, objective: Objective, settings: Settings, backbone: list[Tensor], seed: int
    ) -> None:
        super().__init__(objective, settings, backbone, seed)
        strategy, options = objective.strategy, settings.refresh
        assert options is not None
        self.generator = torch.Generator().manual_seed(seed)
        given: dict[str, Any] = {
            name: value
            for name, value in vars(options).items()
            if value is not None and name not in ("ascent_loss", "first_task", "fisher_samples")
        }
        self.refresh = ck.optim.Refresh(
            self.optimizer,
            strategy.context.whole,
            settings.config.refresh,
            scaler=self.scaler,
            generator=self.generator,
            group=strategy.ranks.group,
            **given,
        )
        self.plain_steps = 0
        """The steps of the tasks before the first one that refreshes."""
        self.options = dataclasses.replace(
            options,
            ascent_loss=options.ascent_loss
            or ("whole" if options.preset == "paper" else "current"),
            **vars(self.refresh.settings),
        )

    @property
    def outermost(self) -> torch.optim.Optimizer:
        return self.refresh

    def _forget_curvature(self, names: list[str]) -> None:
        super()._forget_curvature(names)
        self.refresh.forget(names)

    @property
    def has_begun(self) -> bool:
        return self.strategy.tasks_done + 1 >= self.options.first_task

    def graph_key(self) -> Hashable:
        due = (self.steps - self.plain_steps) % self.refresh.settings.interval == 0
        return super().graph_key(), self.has_begun and due

    def descend(self, step: Step) -> Loss:
        if not self.has_begun:
            return super().descend(step)

        def on_new_samples() -> Loss:
            # All of the method's passes run, so that BatchNorm moves as it would without refresh.
            return self.differentiate(
                step, lambda part, loss: self.objective.new_samples_loss(part, loss.logits)
            )

        whole = self.options.ascent_loss == "whole"
        self.refresh.steps = self.steps - self.plain_steps  # it does not count a graph's replays
        return self.refresh.step(lambda: self.backward(step), None if whole else on_new_samples)

    def end_task(self, task: Task) -> None:
        if not self.has_begun:
            self.plain_steps = self.steps
        most = self.options.fisher_samples
        with fisher_batches(self.strategy, task, most, self.generator) as batches:
            self.refresh.update_curvature(batches)
        super().end_task(task)

    def coverage(self) -> dict[str, dict[str, str]]:
        return super().coverage() | {"refresh": self.refresh.coverage()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"plain_steps": self.plain_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.plain_steps = state["plain_steps"]
