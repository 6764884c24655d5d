"""Without a wait for the device, so that a step can be captured on this backend too."""

import torch
from torch import Tensor

from clkernels.backends.reference import philox


def _below(counts: Tensor, seed: Tensor, offset: Tensor, place: int, groups: Tensor) -> Tensor:
    high, low = philox.words_of(seed, offset, place, philox.NOISE, groups)[:2]
    return (high << 31 | low >> 1) % counts


def _last_equal(keys: Tensor, wanted: Tensor, before: Tensor) -> Tensor:
    """For each wanted value, its last place in `keys` below `before`, or −1."""
    count = len(keys)
    ordered = (keys * count + torch.arange(count, device=keys.device)).sort().values
    found = torch.searchsorted(ordered, wanted * count + before) - 1
    place = ordered[found.clamp_min(0)] - wanted * count
    return torch.where((found >= 0) & (place >= 0), place, -1)


def update_(stores: list[Tensor], values: list[Tensor], state: Tensor) -> None:
    count, capacity = len(values[0]), len(stores[0])
    seed, _, seen = state
    numbers = seen + torch.arange(count, device=state.device)
    drawn = _below(numbers + 1, seed, torch.zeros_like(seed), 1, numbers)
    slots = torch.where(numbers < capacity, numbers, drawn)
    if count and capacity:
        # All rows that aim at one slot write the same thing: the last sample, or what it holds.
        targets = slots.clamp_max(capacity - 1)
        last = _last_equal(slots.clamp_max(capacity), targets, torch.full_like(slots, count))
        for store, new in zip(stores, values, strict=True):
            taken = (last >= 0).view(-1, *[1] * (new.dim() - 1))
            store[targets] = torch.where(taken, new[last], store[targets])
    state[2:] += count


def draw(state: Tensor, capacity: int, count: int) -> Tensor:
    """The first `count` steps of a Fisher-Yates shuffle, all at once."""
    seed, offset, seen = state
    steps, held = torch.arange(count, device=state.device), seen.clamp_max(capacity)
    partners = steps + _below((held - steps).clamp_min(1), seed, offset, 2, steps)
    # The row at place t just before step t: it came along a chain of earlier swaps.
    origins = _last_equal(partners, steps, steps)
    origins = torch.where(origins >= 0, origins, steps)
    for _ in range(count.bit_length()):
        origins = origins[origins]
    earlier = _last_equal(partners, partners, steps)
    state[1:2] += 1
    return torch.where(earlier >= 0, origins[earlier], partners).masked_fill_(steps >= held, -1)
