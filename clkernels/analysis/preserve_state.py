"""Measuring in the middle of training, without changing what training does next."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels.curvature.batches import Batches
from clkernels.curvature.samples import Precision, measuring


def random_state(loader: Any = None) -> dict[str, Any]:
    """Of the global generators, and of the loader's own."""
    numpy = sys.modules.get("numpy.random")
    return {
        "python": random.getstate(),
        "numpy": numpy.get_state() if numpy else None,
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "loader": [generator.get_state() for generator in generators_of(loader)],
    }


def set_random_state(state: Mapping[str, Any], loader: Any = None) -> None:
    random.setstate(state["python"])
    if state["numpy"] and (numpy := sys.modules.get("numpy.random")):
        numpy.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    for generator, own in zip(generators_of(loader), state["loader"], strict=False):
        generator.set_state(own)


@contextlib.contextmanager
def own_randomness(seed: int | None = None, loader: Any = None) -> Iterator[None]:
    """Restores those generators afterwards. A seed fixes the block's draws on the CPU."""
    state = random_state(loader)
    if seed is not None:
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(seed % 2**32)
    try:
        yield
    finally:
        set_random_state(state, loader)


@contextlib.contextmanager
def unnoticed(model: nn.Module) -> Iterator[Precision]:
    """As `measuring`, and restores the global generators, which a loader or a model may move."""
    device = next(model.parameters()).device
    with (
        own_randomness(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        measuring(model, device) as precision,
    ):
        yield precision


def generators_of(loader: Any) -> list[torch.Generator]:
    """Those of a `DataLoader` and of its samplers."""
    samplers = (
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers))
    return [part for part in found if isinstance(part, torch.Generator)]


def leaving_its_generators(batches: Batches) -> Iterator[Any]:
    """Yields the batches, then restores a `DataLoader`'s generators, which training may share."""
    states = [(generator, generator.get_state()) for generator in generators_of(batches)]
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
