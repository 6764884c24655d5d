import torch

import clkernels as ck
from bench import timing


def test_reservoir(compare, device):
    images = torch.randint(256, (32, 3, 32, 32), device=device).byte()
    columns = images, torch.arange(32, device=device), torch.randn(32, 100, device=device)
    buffer, seen = ck.nn.ReplayBuffer(500), 0
    stores = [column.new_zeros(500, *column.shape[1:]) for column in columns]

    def ours():
        buffer.add(*columns[:2], logits=columns[2])
        return buffer.draw(32)

    def batched():
        nonlocal seen
        numbers = torch.arange(seen, seen := seen + 32, device=device)
        drawn = (torch.rand(32, device=device) * (numbers + 1)).long()
        slots = torch.where(numbers < 500, numbers, drawn)
        (kept,) = (slots < 500).nonzero(as_tuple=True)
        for store, values in zip(stores, columns, strict=True):
            store[slots[kept]] = values[kept]
        return torch.randperm(500, device=device)[:32]

    def floor():
        torch._foreach_copy_([store[:32] for store in stores], columns)

    contenders = {timing.OURS: ours, "batched torch": batched, "floor: copying the batch": floor}
    compare("`ReplayBuffer`: add 32 CIFAR images with logits, and draw 32", contenders)
