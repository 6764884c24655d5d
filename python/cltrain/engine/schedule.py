"""A task's batches and steps, and the learning rate of each step."""

import math

import clkernels as ck
from cltrain.config.options import Config
from cltrain.strategy.cosine import cosine_decay

_DECAYS = {
    "constant": ck.optim.ConstantRate,
    "intra-task": ck.optim.IntraTaskDecay,
    "continuous": ck.optim.ContinuousDecay,
}
_CYCLES, _LOWEST = 7, 0.01


class Schedule:
    """What the options say of one task. The training loop follows it, and the bounds read it."""

    def __init__(self, config: Config, samples: int, *, first: bool) -> None:
        self.config = config
        self.sizes = _batch_sizes(samples, config.batch_size * config.accumulate)
        """The new samples of each step of an epoch."""
        epochs, self.lr, self.milestones = config.epochs, config.lr, config.milestones
        self.weight_decay, steps = config.weight_decay, config.steps
        if first:
            epochs, self.lr = config.first_epochs or epochs, config.first_lr or self.lr
            self.milestones = config.first_milestones or self.milestones
            steps = None if config.first_epochs else steps
            if config.first_weight_decay is not None:
                self.weight_decay = config.first_weight_decay
        self.steps = steps or epochs * len(self.sizes)
        self.epochs = math.ceil(self.steps / len(self.sizes))

    def rate(self, step: int, overall: int) -> float:
        """The learning rate after so many steps of this task, and so many of the run."""
        config, epoch = self.config, step // len(self.sizes)
        rate = self.lr
        if self.milestones:
            rate *= config.milestone_factor ** sum(epoch >= after for after in self.milestones)
        if config.warmup:
            rate *= min(1, (step + 1) / (config.warmup * len(self.sizes)))
        if config.schedule in _DECAYS:
            return rate * _DECAYS[config.schedule].factor(step, overall)
        if config.schedule == "cosine":
            return rate * cosine_decay(step, self.steps)
        if config.schedule == "quarter-cosine":
            return rate * math.cos(99 * math.pi * epoch / (200 * max(1, self.epochs - 1)))
        # Cycle k covers the times from 2^k to 2^(k + 1), so the last one ends with the task.
        within = 2 * math.frexp(1 + (2**_CYCLES - 1) * step / self.steps)[0] - 1
        return rate * (_LOWEST + (1 - _LOWEST) * (1 + math.cos(math.pi * within)) / 2)


def _batch_sizes(samples: int, batch_size: int) -> list[int]:
    sizes = [min(batch_size, samples - start) for start in range(0, samples, batch_size)]
    if len(sizes) > 1 and sizes[-1] == 1 < batch_size:  # BatchNorm cannot train on one sample
        sizes[-2:] = [batch_size + 1]
    return sizes
