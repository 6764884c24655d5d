"""Measuring in the middle of training, without changing what training does next."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels.curvature.batches import Batches
from clkernels.curvature.samples import Precision, measuring


@contextlib.contextmanager
def unnoticed(model: nn.Module) -> Iterator[Precision]:
    """As `measuring`, and restores the global generators, which a loader or a model may move."""
    device, numpy = next(model.parameters()).device, sys.modules.get("numpy.random")
    states = random.getstate(), numpy.get_state() if numpy else None
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            measuring(model, device) as precision,
        ):
            yield precision
    finally:
        random.setstate(states[0])
        if numpy:
            numpy.set_state(states[1])


def leaving_its_generators(batches: Batches) -> Iterator[Any]:
    """Yields the batches, then restores a `DataLoader`'s generators, which training may share."""
    samplers = (
        getattr(batches, "sampler", None),
        getattr(getattr(batches, "batch_sampler", None), "sampler", None),
    )
    found = (getattr(owner, "generator", None) for owner in (batches, *samplers))
    states = [(part, part.get_state()) for part in found if isinstance(part, torch.Generator)]
    try:
        yield from batches
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextlib.contextmanager
def without_hooks(params: Sequence[Tensor]) -> Iterator[None]:
    """Suspends the parameters' hooks, which could change or record a measured gradient."""
    held = [(hooks, hooks.copy()) for param in params if (hooks := param._backward_hooks)]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, saved in held:
            hooks.update(saved)
