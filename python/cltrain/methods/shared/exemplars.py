"""Methods that keep as many samples of each class, and merge them into the next task's data."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.methods.shared import heads
from cltrain.models.network import Outputs
from cltrain.options.fields import Positive
from cltrain.strategy.base import Strategy, StrategyContext
from cltrain.strategy.terms import Batch, LossTerm, all_samples


class ExemplarStrategy(Strategy):
    """Keeps a random choice of each class's samples.

    The exemplars of a class that comes back are chosen anew, from its stored and its new samples.
    """

    fills_memory = balances_memory = True
    has_class_state = True

    def preference(self, samples: Samples, counts: Tensor, most: int) -> Tensor:
        """For samples sorted by class, each one's place in its class's order of choice.

        `counts` holds the classes' sizes. Only the first `most` places of each class matter.
        """
        generator = self.context.generator
        orders = [torch.randperm(count, generator=generator) for count in counts.tolist()]
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
        return (torch.cat(orders) + starts).argsort() - starts

    def task_and_memory(self, task: Task) -> Samples:
        """The samples to train on, from which the next exemplars are chosen."""
        return task.train + self.memory.samples() if len(self.memory) else task.train

    def training_samples(self, task: Task) -> Samples:
        return self.task_and_memory(task)

    def end_task(self, task: Task) -> None:
        candidates = self.task_and_memory(task)
        labels, rows = candidates.labels.cpu().sort(stable=True)
        # With fewer places than classes, the earliest classes get one each.
        share, spare = divmod(self.memory.room(self.seen_classes), self.seen_classes)
        quotas = share + (labels < spare)
        # The memory is in the order of choice, so as room shrinks the last exemplars are dropped.
        starts = torch.searchsorted(labels, labels)
        places = torch.arange(len(labels)) - starts
        if (fresh := self.context.in_task.cpu()[labels] & (quotas > 0)).any():
            counts = labels[fresh].unique_consecutive(return_counts=True)[1]
            samples = candidates[rows[fresh].to(self.device)]
            places[fresh] = self.preference(samples, counts, share + 1)
        kept = places < quotas
        chosen = rows[kept][(starts + places)[kept].argsort()]
        self.memory.replace(candidates[chosen.to(self.device)])


class HerdingStrategy(ExemplarStrategy):
    """Keeps the samples whose mean features are nearest to those of their class."""

    def preference(self, samples: Samples, counts: Tensor, most: int) -> Tensor:
        unit, starts = F.normalize(self.features(samples)), counts.cumsum(0) - counts
        places = torch.full((len(samples),), most)
        for size in counts.unique().tolist():  # Classes of one size are herded together.
            rows = starts[counts == size, None] + torch.arange(size)
            picks = ck.nn.herd(unit[rows.to(self.device)], most).cpu()
            places[rows.gather(1, picks)] = torch.arange(picks.shape[1])
        return places


class DistilsWithExemplars(HerdingStrategy):
    """Trains on the task and a herded memory, with (1 − λ)·cross-entropy + λ·distillation.

    λ is the share of the classes so far that the task does not have.
    """

    @dataclass(frozen=True)
    class Options:
        temperature: Positive = 2.0
        """The temperature of both networks' softmax in the distillation."""
        fresh_rows: bool = False
        """Draw the head's rows for a later task's classes when it begins, as PyCIL does."""

    needs_teacher = True
    has_softmax = False  # Its softmax must span the tasks.

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.network.feature_width()

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        # A grown head has rows of zeros, and weight decay has shrunk those that were waiting.
        if self.options.fresh_rows and self.past_classes and self.context.text_head is None:
            heads.draw(self.network.linear_head(), task.new_classes, self.context.generator)

    def corrected(self, logits: Tensor) -> Tensor:
        """The logits of the classes so far, with any correction of earlier tasks."""
        return logits[:, : self.seen_classes]

    def main_term(self) -> LossTerm:
        return LossTerm(self.with_distillation, all_samples)

    def with_distillation(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The loss. As in the papers, the distillation has no factor of the temperature squared."""
        logits = self.corrected(outputs.logits)
        loss = F.cross_entropy(logits, batch.labels)
        if batch.teacher is None:
            return loss
        learned, taught = (
            side[:, : self.past_classes] / self.options.temperature
            for side in (logits, self.corrected(batch.teacher.logits))
        )
        distillation = F.cross_entropy(learned, taught.softmax(1))
        return distillation.lerp(loss, self.context.in_task.float().mean())
