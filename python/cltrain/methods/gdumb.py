"""GDumb (Prabhu et al., 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cltrain import Batch, InputError, LossTerm, Outputs, Samples, Step, StrategyContext, Task
from cltrain.methods.shared import DrawsOnDevice, KeepsFirstWeights
from cltrain.options import Unit


class GDumb(DrawsOnDevice, KeepsFirstWeights):
    """A fresh network, trained on the memory alone.

    The memory takes samples greedily, and keeps its classes level.
    """

    @dataclass(frozen=True)
    class Options:
        cutmix: Unit | None = None
        """The share of batches that get CutMix. If not given: 0.5 where images are augmented."""

    name = "gdumb"
    capture_blocker = None
    accepts = ()
    fills_memory = balances_memory = True
    defaults = {"epochs": 128, "batch_size": 16, "lr": 0.05, "schedule": "restarts"}
    pretrained_defaults = {"epochs": 8}

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.cutmix = (
            0.5 * bool(self.transform.augments) if options.cutmix is None else options.cutmix
        )
        if self.cutmix and self.network.example.dim() != 4:
            raise InputError("--method.cutmix needs images")
        if not self.memory.capacity:
            raise InputError("gdumb learns only from its memory: raise --buffer-size")

    def begin_task(self, task: Task, optimizer: torch.optim.Optimizer) -> None:
        generator, held = self.context.generator, len(self.memory)
        samples = self.memory.samples() + task.train if held else task.train
        order = torch.cat(
            [torch.arange(held), held + torch.randperm(len(task.train), generator=generator)]
        )
        room = self.memory.room(self.seen_classes)
        kept = greedy_balance(samples.labels.cpu()[order].tolist(), room, generator)
        self.memory.replace(samples[order[kept].to(self.device)])
        self.restart(optimizer)

    def training_samples(self, task: Task) -> Samples:
        return self.memory.samples()

    def prepare(self, step: Step) -> Step:
        """Pastes one random box of each image into the next. The batch's order is random."""
        if not self.cutmix:
            return step
        source, batch = next(iter(step.batches.items()))
        chance, area, *centre = torch.rand(4, generator=self.draws, device=self.device).unbind()
        half = area.sqrt() / 2 * (chance < self.cutmix)
        rows, columns = (
            ((torch.arange(side, device=self.device) + 0.5) / side - middle).abs() < half
            for side, middle in zip(batch.inputs.shape[2:], centre, strict=True)
        )
        box = rows[:, None] & columns
        mixed = torch.where(box, batch.inputs.roll(1, 0), batch.inputs)
        return step.with_batch(source, batch._replace(inputs=mixed, drawn=box.float().mean()))

    def main_term(self) -> LossTerm:
        return LossTerm(self.mixed_loss) if self.cutmix else super().main_term()

    def mixed_loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The cross-entropies of each image's two labels, weighted by their areas."""
        labels = batch.labels, batch.labels.roll(1, 0)
        kept, pasted = (self.label_loss.loss(part, outputs.logits) for part in labels)
        return kept.lerp(pasted, batch.drawn)


def greedy_balance(labels: list[int], room: int, generator: torch.Generator) -> list[int]:
    """The places in a stream of the samples that stay.

    A sample enters if there is room, or if its class is below an equal share. A random sample of
    the largest class then leaves.
    """
    members: dict[int, list[int]] = {}
    draws = torch.rand(len(labels), generator=generator, dtype=torch.float64).tolist()
    for place, (label, draw) in enumerate(zip(labels, draws, strict=True)):
        same = members.setdefault(label, [])
        if place >= room:
            if len(same) >= room // len(members):
                continue
            largest = max(members.values(), key=len)
            largest.pop(int(draw * len(largest)))
        same.append(place)
    return sorted(place for same in members.values() for place in same)
