"""Measuring in the middle of training, without changing what training does next."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels.curvature.samples import Batches, measuring


@contextlib.contextmanager
def unnoticed(model: nn.Module) -> Iterator[None]:
    """A loader that shuffles, or a model that draws in eval mode, must not move a generator."""
    device, numpy = next(model.parameters()).device, sys.modules.get("numpy.random")
    states = random.getstate(), numpy.get_state() if numpy else None
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            measuring(model, device),
        ):
            yield
    finally:
        random.setstate(states[0])
        if numpy:
            numpy.set_state(states[1])


def leaving_its_generators(batches: Batches) -> Iterator[Any]:
    """A `DataLoader` may share its generator with the one that training reads."""
    samplers = (
        getattr(batches, "sampler", None),
        getattr(getattr(batches, "batch_sampler", None), "sampler", None),
    )
    found = (getattr(owner, "generator", None) for owner in (batches, *samplers))
    states = [(own, own.get_state()) for own in found if isinstance(own, torch.Generator)]
    try:
        yield from batches
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextlib.contextmanager
def without_hooks(params: Sequence[Tensor]) -> Iterator[None]:
    """A hook on a gradient would change the measured one, and may keep what it has seen."""
    held = [(hooks, hooks.copy()) for param in params if (hooks := param._backward_hooks)]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, own in held:
            hooks.update(own)
