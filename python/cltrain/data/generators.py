"""Storing random generators, whose state only a device of the same type can take."""

import torch
from torch import Tensor

State = dict[str, Tensor]


def generator_state(generator: torch.Generator) -> State:
    return {generator.device.type: generator.get_state()}


def restore_generator(generator: torch.Generator, state: State) -> None:
    """On another type of device, it goes on from its seed."""
    if generator.device.type in state:
        generator.set_state(state[generator.device.type].cpu())


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Those that dropout draws from."""
    own = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *own]
