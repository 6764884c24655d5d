"""Saving and restoring random generators. A state fits only a device of the same type."""

import torch
from torch import Tensor

State = dict[str, Tensor]


def generator_state(generator: torch.Generator) -> State:
    """The generator's state, under the type of its device."""
    return {generator.device.type: generator.get_state()}


def restore_generator(generator: torch.Generator, state: State) -> None:
    """Restores the state. A generator on another type of device is left as it was seeded."""
    if generator.device.type in state:
        generator.set_state(state[generator.device.type].cpu())


def default_generators(device: torch.device) -> list[torch.Generator]:
    """torch's global generators for the CPU and the device, which dropout draws from."""
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]
