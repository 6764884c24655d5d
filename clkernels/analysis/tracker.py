"""The decomposition of forgetting, and the cumulative gradient alignment (CGA), in any loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels import distributed, torch_private
from clkernels.analysis.preserve_state import leaving_its_generators, unnoticed, without_hooks
from clkernels.analysis.sample_buffer import SampleBuffer
from clkernels.curvature.batches import (
    Batch,
    Batches,
    Forward,
    as_batch,
    cloned,
    outputs_of,
    read_batches,
)
from clkernels.curvature.per_sample.likelihoods import (
    kept_targets,
    likelihood_of,
    refuse_wrong_default,
)
from clkernels.curvature.running.names import ByName
from clkernels.curvature.samples import Estimate, Precision
from clkernels.ops.dots import multi_dot

Loss = Callable[[Any, Any, int], Tensor]
"""Gets a batch's inputs and labels, and its task's number. Returns the batch's mean loss."""

_STATE_FORMAT = 1


@dataclass
class _Task:
    train: Batches
    test: Batches
    learned: tuple[float, float]
    """The training and the test loss just after the task."""
    buffer: list[Any]
    cga: Tensor


class ForgettingTracker:
    """Splits each task's forgetting into IGG + empirical forgetting + CGG, and measures its CGA.

    It measures in eval mode, and leaves the weights, `.grad`, the modes and the global random
    generators as they were.

    It runs without autocast. The generators of persistent workers do advance, so do not measure
    with such a loader if you also train from it.

    The CGA takes the actual change of the weights, so it holds under momentum, Adam, projection and
    refresh. It leaves out changes that no optimizer step makes, such as BatchNorm's statistics. A
    large `every` is coarse where the first steps of a task are much the largest.

    Args:
        model: the network that trains.
        loss: the default is a sample's negative log-likelihood, which for classes is the
            cross-entropy. With a head for each task, give a function of (inputs, labels, task)
            that uses that task's head.
        likelihood, forward: for the default loss, as for `diagonal_fisher`.
        every: measure the past tasks' gradients at every so many steps. Each then stands for all
            of the weights' change until the next.
        buffer_batches, buffer_batch_size: of a task's measurement buffer, a random part of its
            training samples. Each measurement takes the next batch.
        generator: chooses those samples.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None = None,
        *,
        likelihood: str = "categorical",
        forward: Forward | None = None,
        every: int = 1,
        buffer_batches: int = 4,
        buffer_batch_size: int = 64,
        generator: torch.Generator | None = None,
    ) -> None:
        sizes = {
            "every": every,
            "buffer_batches": buffer_batches,
            "buffer_batch_size": buffer_batch_size,
        }
        for name, value in sizes.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        if loss is not None and (forward is not None or likelihood != "categorical"):
            raise ValueError("likelihood and forward define the default loss: give them or loss")
        distributed.refuse_sharded(model)
        self._estimate = Estimate(None, likelihood, forward)
        self.model = model
        self.every = every
        self._loss = loss
        self._buffer_shape = buffer_batches, buffer_batch_size
        self._generator = torch.Generator().manual_seed(0) if generator is None else generator
        self._tasks: list[_Task] = []
        self._measurements = 0
        # What is known of the steps since the last measurement.
        self._steps = 0
        self._params: list[Tensor] = []
        self._start: list[Tensor] = []
        self._gradients: list[tuple[Tensor, ...]] = []

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        """Has each `optimizer.step` call `before_step` and `after_step`."""
        optimizer.register_step_pre_hook(lambda *_: self.before_step())
        optimizer.register_step_post_hook(lambda *_: self.after_step())

    def before_step(self) -> None:
        if self._params or not self._tasks:
            return
        params: list[Tensor] = [param for param in self.model.parameters() if param.requires_grad]
        if not params:
            return
        with unnoticed(self.model) as precision, without_hooks(params):
            gradients = []
            for number, task in enumerate(self._tasks):
                stored = task.buffer[self._measurements % len(task.buffer)]
                loss = self._buffered_loss(stored, number, precision)
                gradients.append(
                    torch.autograd.grad(loss, params, materialize_grads=True)
                    if loss.requires_grad
                    else ()
                )
            self._start = [param.detach().clone() for param in params]
        self._params, self._gradients = params, gradients
        self._measurements += 1

    def after_step(self) -> None:
        self._steps += bool(self._params)
        if self._steps >= self.every:
            self._add_alignment()

    def end_task(self, train: Batches, test: Batches) -> None:
        """Notes the losses of the task that was just learned, and fills its measurement buffer.

        Args:
            train, test: yield batches without augmentation. They are read again by
                `report`, so an iterator is held as a list.
        """
        self._add_alignment()
        with unnoticed(self.model) as precision:
            train, test = _rereadable(train), _rereadable(test)
            buffer = SampleBuffer(*self._buffer_shape, self._generator)
            number = len(self._tasks)
            learned = (
                self._mean_loss(train, number, precision, buffer),
                self._mean_loss(test, number, precision),
            )
            cga = torch.zeros((), dtype=self._sum_dtype, device=self._device)
            self._tasks.append(_Task(train, test, learned, buffer.batches(), cga))

    def report(self) -> dict[str, Any]:
        """The measures at the current weights, over all tasks but the last one that has ended.

        Returns:
            The signed means `igg`, `cgg`, `empirical_forgetting`, `expected_forgetting` and `cga`,
            each None with fewer than two tasks. `absolute` holds the means of the absolute values,
            and `per_task` the lists.
        """
        rows = []
        with unnoticed(self.model) as precision:
            pending = self._alignments()
            for number, task in enumerate(self._tasks[:-1]):
                train, test = (
                    self._mean_loss(part, number, precision) for part in (task.train, task.test)
                )
                first_train, first_test = task.learned
                cga = float(task.cga + pending.get(number, 0))
                gaps = first_train - first_test, test - train
                rows.append((*gaps, train - first_train, test - first_test, cga))
        names = "igg", "cgg", "empirical_forgetting", "expected_forgetting", "cga"
        per_task = {name: [row[place] for row in rows] for place, name in enumerate(names)}
        signed, absolute = (
            {name: fmean(map(size, row)) if row else None for name, row in per_task.items()}
            for size in (float, abs)
        )
        return signed | {"absolute": absolute, "per_task": per_task}

    def state_dict(self) -> dict[str, Any]:
        """All but the tasks' batches."""
        names: dict[Tensor, str] = {param: name for name, param in self.model.named_parameters()}
        return {
            "format": _STATE_FORMAT,
            "tasks": [(task.learned, task.buffer, task.cga) for task in self._tasks],
            "generator": self._generator.get_state(),
            "counts": (self._measurements, self._steps),
            "pending": ([names[param] for param in self._params], self._start, self._gradients),
        }

    def load_state_dict(
        self, state: dict[str, Any], batches: Sequence[tuple[Batches, Batches]] = ()
    ) -> None:
        """`batches` holds what `end_task` was given for each task so far: (train, test)."""
        if state["format"] > _STATE_FORMAT:
            raise ValueError(
                f"this state has format {state['format']}: upgrade clkernels to load it"
            )
        if len(batches) != len(state["tasks"]):
            raise ValueError(
                f"the state has {len(state['tasks'])} tasks, but batches has {len(batches)}"
            )
        stored, (names, start, gradients) = torch_private.map_tensors(
            lambda tensor: tensor.to(self._device), (state["tasks"], state["pending"])
        )
        self._params = [ByName(self.model)[name] for name in names]
        self._start, self._gradients = start, gradients
        self._tasks = [
            _Task(_rereadable(train), _rereadable(test), *task)
            for (train, test), task in zip(batches, stored, strict=True)
        ]
        self._generator.set_state(state["generator"].cpu())
        self._measurements, self._steps = state["counts"]

    @torch.no_grad()
    def _alignments(self) -> dict[int, Tensor]:
        """⟨ĝ, θ_before − θ_after⟩: η·⟨ĝ, g⟩ for plain SGD, and right for any other step too."""
        if not self._params:
            return {}
        if any(old.shape != now.shape for old, now in zip(self._start, self._params, strict=True)):
            raise RuntimeError("a parameter grew within a task: call end_task before growing it")
        change = torch._foreach_sub(self._start, self._params)
        return {
            number: multi_dot([part.to_dense() for part in gradient], change)
            for number, gradient in enumerate(self._gradients)
            if gradient
        }

    def _add_alignment(self) -> None:
        for number, alignment in self._alignments().items():
            self._tasks[number].cga = self._tasks[number].cga + alignment.to(self._sum_dtype)
        self._steps, self._params, self._start, self._gradients = 0, [], [], []

    @torch.no_grad()
    def _mean_loss(
        self, batches: Batches, task: int, precision: Precision, buffer: SampleBuffer | None = None
    ) -> float:
        total, count = torch.zeros((2,), dtype=self._sum_dtype, device=self._device)
        forward = self._estimate.forward
        for batch in read_batches(leaving_its_generators(batches), self._device, forward):
            if buffer is not None:
                buffer.offer(batch)
            loss, samples = self._loss_of(batch, task, precision, check=buffer is not None)
            total, count = total + samples * loss.to(total.dtype), count + samples
        if not count:
            raise ValueError(f"the batches of task {task} yielded no samples")
        return float(total) / float(count)

    def _buffered_loss(self, stored: Any, task: int, precision: Precision) -> Tensor:
        """The mean loss of one batch of a measurement buffer, which may be in pieces."""
        pieces = stored if isinstance(stored, list) else [stored]
        batches = [as_batch(piece, self._estimate.forward) for piece in pieces]
        losses = [self._loss_of(batch, task, precision) for batch in batches]
        if len(losses) == 1:
            return losses[0][0]
        total = torch.stack([loss * samples for loss, samples in losses]).sum()
        return total / torch.as_tensor(sum(samples for _, samples in losses)).clamp_min(1)

    def _loss_of(
        self, batch: Batch, task: int, precision: Precision, *, check: bool = False
    ) -> tuple[Tensor, Tensor | int]:
        """The batch's mean loss, and the number of samples that it is over."""
        if self._loss is None:
            return self._negative_log_likelihood(batch, precision, check)
        function, (inputs, labels) = self._loss, batch.content
        loss = precision.run(lambda: function(cloned(inputs), labels, task))
        if loss.dim():
            raise ValueError(f"loss must return one number, not of shape {tuple(loss.shape)}")
        return loss, batch.size or 0

    def _negative_log_likelihood(
        self, batch: Batch, precision: Precision, check: bool
    ) -> tuple[Tensor, Tensor | int]:
        name, forward = self._estimate.likelihood, self._estimate.forward
        if forward is None and torch.is_tensor(inputs := batch.content[0]):
            dtype = next(self.model.parameters()).dtype
            inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs  # autocast is off
            batch = batch._replace(content=(inputs, batch.content[1]))
        outputs = precision.run(lambda: outputs_of(self.model, batch, forward))
        logits, labels = outputs.logits, outputs.labels
        if labels is None:
            raise ValueError("the tracker measures losses, so its batches need labels")
        if check:
            refuse_wrong_default(name, batch, outputs)
        likelihood = likelihood_of(name, logits, labels)
        if likelihood.labels is None:  # the labels are probabilities of the classes
            return F.cross_entropy(logits, labels), len(logits)
        kept = kept_targets(likelihood)
        logs = likelihood.log_probabilities(likelihood.labels.masked_fill(~kept, 0))
        samples = kept.any(1).sum()
        return -logs.masked_fill(~kept, 0).sum() / samples.clamp_min(1), samples

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def _sum_dtype(self) -> torch.dtype:
        return torch.float32 if self._device.type == "mps" else torch.float64


def _rereadable(batches: Batches) -> Batches:
    return list(batches) if isinstance(batches, Iterator) else batches
