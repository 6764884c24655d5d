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
from clkernels.curvature.samples import Batches, read_batches
from clkernels.ops.dots import multi_dot

Loss = Callable[[Tensor, Any, int], Tensor]
"""Gets a batch's inputs and labels, and its task's number. Returns the batch's mean loss."""

_STATE_FORMAT = 1


@dataclass
class _Task:
    train: Batches
    test: Batches
    learned: tuple[float, float]
    """The training and the test loss just after the task."""
    buffer: list[tuple[Tensor, ...]]
    cga: Tensor


class ForgettingTracker:
    """Splits each task's forgetting into IGG + empirical forgetting + CGG, and measures its CGA.

    It measures in eval mode, and leaves the weights, `.grad`, the modes and the global random
    generators as they were.

    Args:
        model: the network that trains.
        loss: the default is the cross-entropy of `model(inputs)`. With a head for each task, give
            a function of (inputs, labels, task) that uses that task's head.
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
        distributed.refuse_sharded(model)
        self.model = model
        self.every = every
        self._loss = loss or self._cross_entropy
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
        with unnoticed(self.model), without_hooks(params):
            gradients = []
            for number, task in enumerate(self._tasks):
                inputs, labels = task.buffer[self._measurements % len(task.buffer)]
                loss = self._loss(inputs.clone(), labels, number)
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
            train, test: yield (inputs, labels) without augmentation. They are read again by
                `report`, so an iterator is held as a list.
        """
        self._add_alignment()
        with unnoticed(self.model):
            train, test = _rereadable(train), _rereadable(test)
            buffer = _Buffer(*self._buffer_shape, self._generator)
            number = len(self._tasks)
            learned = self._mean_loss(train, number, buffer.offer), self._mean_loss(test, number)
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
        with unnoticed(self.model):
            pending = self._alignments()
            for number, task in enumerate(self._tasks[:-1]):
                train, test = (self._mean_loss(own, number) for own in (task.train, task.test))
                first_train, first_test = task.learned
                cga = float(task.cga + pending.get(number, 0))
                gaps = first_train - first_test, test - train
                rows.append((*gaps, train - first_train, test - first_test, cga))
        names = "igg", "cgg", "empirical_forgetting", "expected_forgetting", "cga"
        per_task = {name: [row[place] for row in rows] for place, name in enumerate(names)}
        signed, absolute = (
            {name: fmean(map(size, own)) if own else None for name, own in per_task.items()}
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
        self._params = [self.model.get_parameter(name) for name in names]
        self._start, self._gradients = start, gradients
        self._tasks = [
            _Task(_rereadable(train), _rereadable(test), *own)
            for (train, test), own in zip(batches, stored, strict=True)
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
        self, batches: Batches, task: int, see: Callable[[Tensor, Any], None] | None = None
    ) -> float:
        total, count = torch.zeros((), dtype=self._sum_dtype, device=self._device), 0
        for inputs, labels in read_batches(leaving_its_generators(batches), self._device):
            if see is not None:
                see(inputs, labels)
            loss = self._loss(inputs.clone(), labels, task)  # a model may change its input in place
            if loss.dim():
                raise ValueError(f"loss must return one number, not of shape {tuple(loss.shape)}")
            total, count = total + len(inputs) * loss.to(total.dtype), count + len(inputs)
        if not count:
            raise ValueError(f"the batches of task {task} yielded no samples")
        return float(total) / count

    def _cross_entropy(self, inputs: Tensor, labels: Any, _task: int) -> Tensor:
        if inputs.is_floating_point():  # autocast is off
            inputs = inputs.to(next(self.model.parameters()).dtype)
        return F.cross_entropy(self.model(inputs), labels)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def _sum_dtype(self) -> torch.dtype:
        return torch.float32 if self._device.type == "mps" else torch.float64


def _rereadable(batches: Batches) -> Batches:
    return list(batches) if isinstance(batches, Iterator) else batches


class _Buffer:
    """A uniform sample of a stream: those that drew the smallest random numbers."""

    def __init__(self, batches: int, batch_size: int, generator: torch.Generator) -> None:
        self.size, self.batch_size, self.generator = batches * batch_size, batch_size, generator
        self.held: list[Tensor] = []

    def offer(self, inputs: Tensor, labels: Tensor) -> None:
        draws = torch.rand(len(inputs), generator=self.generator, device=self.generator.device)
        columns = [draws.to(inputs.device), inputs, labels]
        if self.held:
            columns = [torch.cat(pair) for pair in zip(self.held, columns, strict=True)]
        kept = columns[0].argsort(stable=True)[: self.size]
        self.held = [column[kept] for column in columns]

    def batches(self) -> list[tuple[Tensor, ...]]:
        """Of nearly one size, so that each sample counts alike."""
        count = -(-len(self.held[0]) // self.batch_size)
        return list(zip(*(column.tensor_split(count) for column in self.held[1:]), strict=True))
