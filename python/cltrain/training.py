"""Training one task: epochs, steps, and the watch on the loss."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

import clkernels as ck
from cltrain.config import Config
from cltrain.data.tasks import Task
from cltrain.errors import DivergedError, InputError
from cltrain.strategies.descent import Descent

# Reading a loss waits for the device, so they are read only at each progress update.
_STEPS_BETWEEN_UPDATES = 50

_SCHEDULES = {
    "constant": ck.optim.ConstantRate,
    "intra-task": ck.optim.IntraTaskDecay,
    "continuous": ck.optim.ContinuousDecay,
}

Report = Callable[[int, int, float], None]
"""Gets the steps done, the task's steps, and the recent loss."""


def train_task(
    descent: Descent, task: Task, config: Config, generator: torch.Generator, report: Report
) -> None:
    strategy = descent.strategy
    strategy.begin_task(task, descent.optimizer)
    samples = strategy.training_samples(task)
    if len(samples) and not any(param.requires_grad for param in strategy.model.parameters()):
        raise InputError("the model has no parameter that requires a gradient")
    sizes = _batch_sizes(len(samples), config.batch_size)
    total = (config.steps or config.epochs * len(sizes)) if sizes else 0
    epochs = math.ceil(total / len(sizes)) if sizes else 0
    done = 0
    losses: list[Tensor] = []
    strategy.model.train()
    for epoch in range(epochs):
        strategy.begin_epoch(epoch, epochs)
        lr = config.lr * 0.1 ** sum(epoch >= after for after in config.milestones)
        batches = samples.batches(sizes, shuffle=generator)
        for batch in itertools.islice(batches, total - epoch * len(sizes)):
            factor = _decay(config.schedule, done + len(losses), total, descent.steps)
            for group in descent.optimizer.param_groups:
                group["lr"] = lr * factor
            losses.append(descent.step(*batch))
            if len(losses) == _STEPS_BETWEEN_UPDATES or done + len(losses) == total:
                values = torch.stack(losses).tolist()
                for step, value in enumerate(values, done + 1):
                    if not math.isfinite(value):
                        raise _diverged(f"the loss became {value}", step, task, config)
                done, losses = done + len(values), []
                report(done, total, sum(values) / len(values))
    if not all(param.isfinite().all() for param in strategy.parameters()):
        raise _diverged("the weights stopped being finite", total, task, config)
    descent.end_task(task)


def _decay(schedule: str, in_task: int, of_task: int, overall: int) -> float:
    if schedule == "cosine":
        return 0.5 + 0.5 * math.cos(math.pi * (in_task / of_task))
    return _SCHEDULES[schedule].factor(in_task, overall)


def _batch_sizes(samples: int, batch_size: int) -> list[int]:
    sizes = [min(batch_size, samples - start) for start in range(0, samples, batch_size)]
    if len(sizes) > 1 and sizes[-1] == 1 < batch_size:  # BatchNorm cannot train on one sample
        sizes[-2:] = [batch_size + 1]
    return sizes


def _diverged(what: str, step: int, task: Task, config: Config) -> DivergedError:
    cause = f"a step that is too large: lower --lr (now {config.lr:g}) or the method's weights"
    if config.refresh != "none":
        cause += ", lower --refresh.lr or --refresh.temperature, or raise --refresh.damping"
    return DivergedError(
        f"{what} at step {step} of task {task.index + 1}. The likely cause is {cause}"
    )
