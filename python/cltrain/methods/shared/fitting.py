"""A small training loop for what a method fits between tasks, such as a head."""

from collections.abc import Callable

import torch
from torch import Tensor

from cltrain.strategy.cosine import cosine_decay


def fit(
    optimizer: torch.optim.Optimizer,
    loss: Callable[[], Tensor],
    steps: int,
    decay: Callable[[int, int], float] = cosine_decay,
) -> None:
    """Takes so many steps on `loss`, which draws its own batch, and leaves no gradient behind."""
    (group,) = optimizer.param_groups
    params, rate = group["params"], group["lr"]
    with torch.enable_grad():
        for step in range(steps):
            group["lr"] = rate * decay(step, steps)
            for param, grad in zip(
                params, torch.autograd.grad(loss(), params, allow_unused=True), strict=True
            ):
                param.grad = grad
            optimizer.step()
    optimizer.zero_grad()


def constant(_step: int, _steps: int) -> float:
    """The decay that leaves the learning rate as it is."""
    return 1.0


def balanced_rows(labels: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Rows drawn with replacement, so that every class among the CPU's `labels` is as likely."""
    weights = 1 / labels.bincount()[labels].double()
    return torch.multinomial(weights, count, replacement=True, generator=generator)
