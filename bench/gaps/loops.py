"""Each part of the library in a step of a user's loop, beside the model's bare passes."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import clkernels as ck
from bench.gaps import Gap, seconds_of

CLASSES = 40
# The side of an image, the batch, and the steps that are timed.
SIZES = {"small": (32, 24, 6), "large": (96, 48, 2)}
Step = Callable[[], object]


class Loop:
    """torchvision's ResNet-18, with one batch and a plain optimizer."""

    def __init__(self, size: str) -> None:
        side, batch, _ = SIZES[size]
        self.body = ck.nn.accelerate(torchvision.models.resnet18())
        self.body.fc = nn.Identity()
        self.head = nn.Linear(512, CLASSES)
        self.model = nn.Sequential(self.body, self.head).to(memory_format=torch.channels_last)
        self.images = torch.randint(256, (batch, 3, side, side), dtype=torch.uint8)
        self.inputs = (self.images / 255).contiguous(memory_format=torch.channels_last)
        self.labels = torch.arange(batch) % CLASSES
        self.batches = [(self.inputs, self.labels)]
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4)

    def gradient(self, term: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        self.optimizer.zero_grad()
        features = self.body(self.inputs)
        loss = F.cross_entropy(self.head(features), self.labels)
        (loss if term is None else loss + term(features)).backward()
        return loss

    def step(self, term: Callable[[Tensor], Tensor] | None = None) -> None:
        self.gradient(term)
        self.optimizer.step()


def _refresh(loop: Loop, curvature: str, rank: int | None = None) -> tuple[Step, int]:
    optimizer = ck.optim.Refresh(loop.optimizer, loop.model, curvature, rank=rank, interval=1)
    optimizer.update_curvature(loop.batches)
    return lambda: optimizer.step(loop.gradient), 2


def _penalty(loop: Loop) -> tuple[Step, int]:
    penalty = ck.objective.WeightPenalty(loop.model)
    penalty.update(loop.batches)
    return lambda: (loop.gradient(), penalty.add_to_grads_(), loop.optimizer.step()), 1


def _natural(loop: Loop) -> tuple[Step, int]:
    optimizer = ck.optim.NaturalGradient(loop.model.parameters(), loop.model, 1e-4)
    optimizer.update_curvature(loop.batches)
    return lambda: optimizer.step(loop.gradient), 1


def _replay(loop: Loop) -> tuple[Step, int]:
    buffer = ck.nn.ReplayBuffer(1000)

    def step() -> None:
        buffer.add(loop.images, loop.labels)
        rows = buffer.draw(len(loop.labels))
        loop.inputs = ck.assemble_batch(
            buffer.columns["inputs"], rows, memory_format=torch.channels_last
        )
        loop.step()

    return step, 1


def _etf(loop: Loop) -> tuple[Step, int]:
    head, teacher = ck.nn.ProgressiveETF(512), torch.randn(len(loop.labels), 512)
    head.grow(CLASSES)
    return lambda: loop.step(lambda features: head.loss(features, loop.labels, teacher)), 1


def _router(loop: Loop) -> tuple[Step, int]:
    head = ck.nn.OVAHead(512)
    head.grow(CLASSES)
    return lambda: loop.step(lambda features: head.loss(features, loop.labels)), 1


def _contrastive(loop: Loop) -> tuple[Step, int]:
    term = functools.partial(ck.objective.supervised_contrastive, labels=loop.labels % 4)
    return lambda: loop.step(term), 1


def _tracker(loop: Loop) -> tuple[Step, int]:
    shape = {"buffer_batches": 1, "buffer_batch_size": len(loop.labels)}
    tracker = ck.analysis.ForgettingTracker(loop.model, **shape)  # type: ignore[arg-type]
    tracker.end_task(loop.batches, loop.batches)

    def step() -> None:
        tracker.before_step()
        loop.step()
        tracker.after_step()

    return step, 2


def _fisher(loop: Loop) -> tuple[Step, int]:
    return lambda: ck.curvature.diagonal_fisher(loop.model, loop.batches * 2), 2


# Each gives its step, and the number of gradients that the step's maths needs.
_PARTS: dict[str, Callable[[Loop], tuple[Step, int]]] = {
    "Refresh": functools.partial(_refresh, curvature="diagonal"),
    "Refresh-kfac-256": functools.partial(_refresh, curvature="kfac", rank=256),
    "WeightPenalty": _penalty,
    "NaturalGradient": _natural,
    "ReplayBuffer": _replay,
    "ProgressiveETF": _etf,
    "OVAHead": _router,
    "supervised_contrastive": _contrastive,
    "ForgettingTracker": _tracker,
    "diagonal_fisher": _fisher,
}
FEATURES = list(_PARTS)


def measure(feature: str, size: str) -> Gap:
    loop, (side, batch, steps) = Loop(size), SIZES[size]
    step, gradients = _PARTS[feature](loop)

    def bare() -> None:
        for _ in range(gradients):
            loop.gradient()
        loop.optimizer.step()

    own, floor = map(
        min, zip(*[map(seconds_of, (step, bare)) for _ in range(steps + 1)], strict=True)
    )
    what = "a plain step" if gradients == 1 else "a plain step with a second gradient"
    return Gap(f"ResNet-18, {batch} images of {side} pixels", own, floor, what)
