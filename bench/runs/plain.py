"""ER and DER++ as a careful user writes them over tensors, and the model's steps alone."""

import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.runs.protocol import ALPHA, BATCH, BETA, BUFFER, LR, Job, Outcome, accuracy, finished

_LOSSES: list[Callable[..., Tensor]] = [
    F.cross_entropy,
    lambda logits, stored: ALPHA * F.mse_loss(logits, stored),
    lambda logits, labels: BETA * F.cross_entropy(logits, labels),
]


def _step(
    model: Callable[[Tensor], Tensor],
    is_mlp: bool,
    optimizer: torch.optim.Optimizer,
    x: Tensor,
    *targets: Tensor,
) -> Tensor:
    """With labels alone ER; with labels, stored logits and replayed labels DER++."""
    sizes = [len(part) for part in targets]
    x = x if is_mlp else x.contiguous(memory_format=torch.channels_last)
    optimizer.zero_grad()
    if len(sizes) == 1 or is_mlp:
        logits = model(x).split(sizes) if sizes[1:] else [model(x)]
        first, *others = (
            loss(*pair) for loss, *pair in zip(_LOSSES, logits, targets, strict=False)
        )
        sum(others, first).backward()
    else:  # BatchNorm takes each batch alone, and compiled, it needs each backward pass at once.
        logits = []
        for loss, part, wanted in zip(_LOSSES, x.split(sizes), targets, strict=True):
            logits.append(model(part))
            loss(logits[-1], wanted).backward()
    optimizer.step()
    return logits[0].detach()


def _compiled(model: nn.Module, job: Job) -> Callable[[Tensor], Tensor]:
    """Compiled for the passes of a full step, before the clock starts. Others run eagerly."""
    compiled, is_mlp = torch.compile(model, dynamic=False), job.model == "mlp"
    size = BATCH * (2 if job.method == "er" else 3 if is_mlp else 1)
    inputs = job.test[0][:size] / 255
    inputs = inputs if is_mlp else inputs.contiguous(memory_format=torch.channels_last)
    compiled(inputs).sum().backward()
    return lambda x: compiled(x) if len(x) == size else model(x)


def loop(job: Job, compiles: bool = False) -> Outcome:
    model, random, (example, _) = job.network(), np.random.default_rng(job.seed), job.test
    optimizer, device = torch.optim.SGD(model.parameters(), LR), example.device
    kept_x, kept_y = example.new_empty(BUFFER, *example.shape[1:]), job.test[1].new_empty(BUFFER)
    kept_logits = torch.empty(BUFFER, job.classes, device=device)
    forward, is_mlp = _compiled(model, job) if compiles else model, job.model == "mlp"
    seen = steps = 0

    def draw() -> Tensor:
        held = min(seen, BUFFER)
        return torch.from_numpy(random.choice(held, min(BATCH, held), replace=False)).to(device)

    start = time.perf_counter()
    for images, labels in job.tasks:
        for rows in torch.randperm(len(labels), device=device).split(BATCH):
            x, y = images.index_select(0, rows), labels.index_select(0, rows)
            parts, targets = [x], [y]
            if seen and job.method == "er":
                old = draw()
                parts, targets = [x, kept_x.index_select(0, old)], [torch.cat([y, kept_y[old]])]
            elif seen:
                dark, old = draw(), draw()
                parts += [kept_x.index_select(0, dark), kept_x.index_select(0, old)]
                targets += [kept_logits[dark], kept_y[old]]
            logits = _step(forward, is_mlp, optimizer, torch.cat(parts) / 255, *targets)
            numbers = np.arange(seen, seen + len(y))
            slots = np.where(numbers < BUFFER, numbers, random.integers(numbers + 1))
            if len(new := np.flatnonzero(slots < BUFFER)):
                to, new_rows = torch.from_numpy(np.stack([slots[new], new])).to(device)
                kept_x[to], kept_y[to] = x[new_rows], y[new_rows]
                if job.method == "derpp":
                    kept_logits[to] = logits[new_rows]
            seen, steps = seen + len(y), steps + 1
    finished(logits)
    return Outcome(time.perf_counter() - start, steps, accuracy(model, job))


def bare(job: Job) -> Outcome:
    """The floor: as many steps on a few batches that are ready. It learns nothing of use."""
    model, (images, labels) = job.network(), job.test
    optimizer, count = torch.optim.SGD(model.parameters(), LR), 2 if job.method == "er" else 3
    batches = []
    for _ in range(64):
        rows = torch.randint(len(labels), (count * BATCH,), device=labels.device)
        y, stored = labels[rows], torch.zeros(BATCH, job.classes, device=labels.device)
        targets = [y] if job.method == "er" else [y[:BATCH], stored, y[-BATCH:]]
        batches.append((images[rows] / 255, *targets))
    steps = sum(-(-len(labels) // BATCH) for _, labels in job.tasks)
    start = time.perf_counter()
    for step in range(steps):
        logits = _step(model, job.model == "mlp", optimizer, *batches[step % len(batches)])
    finished(logits)
    return Outcome(time.perf_counter() - start, steps, None)
