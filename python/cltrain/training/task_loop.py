"""Training one task: epochs, steps, the watch on the loss, and the pauses for a checkpoint."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from cltrain.data.memory_limits import needing_memory
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.errors import DivergedError, InputError
from cltrain.options.defaults import is_users_model
from cltrain.options.run import Config
from cltrain.training import devices, lifecycle, process
from cltrain.training.gpu import graphs
from cltrain.training.optimizers import Rate, Schedule
from cltrain.training.stepper import Stepper

# Reading a loss waits for the device, so they are read only at each progress update.
_STEPS_BETWEEN_UPDATES = 50

_SMALLER_STEP = (
    "Lower --batch-size, --replay-size or --image-size, or give --precision bf16, or on a GPU "
    "--graph false"
)
_SMALLER_STATE = (
    "Lower --train-per-class, --buffer-size or the sizes among the --method.* options, or choose "
    "a diagonal curvature"
)


class Observer:
    """Hears how training goes, and says when to pause. `Watch` is the real one."""

    def stop_requested(self) -> bool:
        return False

    def progress(self, done: int, total: int, loss: float) -> None:
        """The task's steps so far, all of them, and the recent loss."""

    def stepped(self, labels: Tensor) -> None:
        """Under --eval-every, a step has been taken on samples with these labels."""

    def checkpoint_due(self, epochs: int) -> bool:
        """Whether to pause for a checkpoint, after so many epochs of the task."""
        return False

    def pause(self, done: int, order: Tensor) -> None:
        """The state may be saved. `order` is that of the generator before this epoch's shuffle."""

    def runs_eagerly(self, reason: str) -> None:
        pass


def train_task(
    stepper: Stepper,
    task: Task,
    config: Config,
    generator: torch.Generator,
    observer: Observer,
    done: int | None = None,
) -> None:
    """Trains one task. If a checkpoint was written within it, `done` counts its steps so far."""
    strategy = stepper.strategy
    with needing_memory(f"the start of task {task.index + 1}", _SMALLER_STATE):
        if done is None:
            stepper.begin_task(task)
            stepper.broadcast_state()
        else:
            lifecycle.enter_task(strategy, task)
        samples = strategy.training_samples(task)
    if len(samples):
        if not any(param.requires_grad for param in stepper.parameters()):
            raise InputError("the model has no parameter that requires a gradient")
        with needing_memory("a training step", _SMALLER_STEP):
            _Epochs(stepper, task, samples, config, observer, done or 0).run(generator)
    else:
        lifecycle.check_steps_are_not_needed(stepper.objective)
    with needing_memory(f"the end of task {task.index + 1}", _SMALLER_STATE):
        stepper.broadcast_state()  # BatchNorm's statistics differ between ranks.
        stepper.end_task(task)
        stepper.broadcast_state()


class _Epochs:
    def __init__(
        self,
        stepper: Stepper,
        task: Task,
        samples: Samples,
        config: Config,
        observer: Observer,
        done: int,
    ) -> None:
        self.stepper, self.task, self.samples = stepper, task, samples
        self.config, self.observer, self.ranks = config, observer, stepper.strategy.ranks
        self.schedule = schedule = Schedule(config, len(samples), first=task.index == 0)
        self.sizes, self.total, self.epochs = schedule.sizes, schedule.steps, schedule.epochs
        self.done = done
        self.losses: list[Tensor] = []

    def run(self, generator: torch.Generator) -> None:
        stepper, config = self.stepper, self.config
        stepper.strategy.model.train(not stepper.strategy.network.keeps_eval_mode)
        with self._stepping() as (step, rate):
            while self.done < self.total:
                epoch, skip = divmod(self.done, len(self.sizes))
                last = min(self.total, (epoch + 1) * len(self.sizes))
                stepper.strategy.begin_epoch(epoch, self.epochs)
                order = generator.get_state()
                batches = self.samples.batches(self.sizes, generator, skip)
                for batch in itertools.islice(batches, last - self.done):
                    rate.set(self.schedule.rate(self.done, stepper.steps))
                    self.losses.append(step(*batch))
                    self.done += 1
                    if config.eval_every:
                        self.observer.stepped(batch[1])
                    if self.done < last and self._must_stop():
                        self._pause(order)
                if self._must_stop(look=True) or self.observer.checkpoint_due(epoch + 1):
                    self._pause(generator.get_state())
        self._check_weights()

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[tuple[Callable[..., Tensor], Rate]]:
        stepper, config, strategy = self.stepper, self.config, self.stepper.strategy
        captures = config.graph and graphs.Recorder.suits(strategy.device)
        if captures:  # also for eager steps, since a buffer that was once captured cannot grow
            strategy.memory.buffer.reserve(
                strategy.memory.is_reservoir * self.epochs * len(self.samples)
            )
        if captures and (reason := graphs.capture_blocker(stepper, config)):
            captures = False
            self.observer.runs_eagerly(reason)
        step: Callable[..., Tensor] = stepper.step
        if captures:
            step = graphs.CapturedSteps(stepper, self.observer.runs_eagerly)
        if config.compile:
            step = self._compiled(step)
        for group in stepper.optimizer.param_groups:
            group["weight_decay"] = self.schedule.weight_decay
        factors = [factor for _, factor in strategy.rate_factors()]
        rate = Rate(stepper.optimizer, config.lr, strategy.device if captures else None, factors)
        # A user's own code could write to a frozen weight in a way that leaves no trace.
        is_ours = not (stepper.objective.has_users_code or is_users_model(config.model))
        with (
            stepper.training(),
            strategy.network.casting_once(is_ours and not config.compile),
            strategy.network.compiling(config.compile),
            devices.tf32(strategy.device, config.tf32),
            process.keeping_freed_memory(
                strategy.device.type == "cpu" and process.IN_OWN_PROCESS.get()
            ),
        ):
            yield step, rate

    def _compiled(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Compiles full steps only. A short batch is not worth a compilation of its own."""
        network = self.stepper.strategy.network
        size = self.config.batch_size * self.config.accumulate
        first = math.ceil(self.stepper.strategy.memory.replay_size / size)

        def regular_ones_compiled(*columns: Tensor) -> Tensor:
            network.uses_compiled = columns[0].shape[0] == size and self.stepper.steps >= first
            return step(*columns)

        return regular_ones_compiled

    def _must_stop(self, look: bool = False) -> bool:
        """Whether to stop now. Several ranks agree on that only when they read the losses."""
        if look or len(self.losses) == _STEPS_BETWEEN_UPDATES:
            self._read_losses()
            return any(self.ranks.gathered(self.observer.stop_requested()))
        return self.observer.stop_requested() and self.ranks.count == 1

    def _read_losses(self) -> None:
        if not self.losses:
            return
        values, self.losses = self.ranks.average([torch.stack(self.losses)])[0].tolist(), []
        for step, value in enumerate(values, self.done - len(values) + 1):
            if not math.isfinite(value):
                raise _diverged(f"the loss became {value}", step, self.task, self.config)
        self.observer.progress(self.done, self.total, sum(values) / len(values))

    def _check_weights(self) -> None:
        trained = [p for p in self.stepper.parameters() if p.requires_grad]
        if not torch.stack([param.isfinite().all() for param in trained]).all():
            raise _diverged("the weights stopped being finite", self.done, self.task, self.config)

    def _pause(self, order: Tensor) -> None:
        self._read_losses()
        self._check_weights()
        self.observer.pause(self.done, order)


def _diverged(what: str, step: int, task: Task, config: Config) -> DivergedError:
    cause = f"a step that is too large: lower --lr (now {config.lr:g}) or the method's weights"
    if config.refresh != "none":
        cause += ", lower --refresh.lr or --refresh.temperature, or raise --refresh.damping"
    if config.precision == "fp16":
        cause += "; or the narrow range of fp16: give --precision bf16"
    return DivergedError(
        f"{what} at step {step} of task {task.index + 1}. The likely cause is {cause}"
    )
