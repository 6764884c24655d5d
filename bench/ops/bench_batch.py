import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

import clkernels as ck
from bench import timing

MEAN, STD = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)


def batched(stores, rows, mean, std, layout):
    images = torch.cat([store.index_select(0, r) for store, r in zip(stores, rows, strict=True)])
    count, device = len(images), images.device
    top, left = torch.randint(9, (2, count), device=device)
    windows = F.pad(images, [4] * 4).unfold(2, 32, 1).unfold(3, 32, 1)
    crops = windows[torch.arange(count, device=device), :, top, left]
    crops = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, crops.flip(3), crops)
    return crops.to(torch.float32, memory_format=layout).sub_(mean).div_(std)


@pytest.mark.parametrize("name", ["contiguous_format", "channels_last"])
def test_assemble_batch(compare, device, name):
    layout, rng = getattr(torch, name), torch.tensor([0, 0], device=device)
    stores = [torch.randint(256, (n, 3, 32, 32), device=device).byte() for n in (5000, 500)]
    rows = [torch.randperm(len(store), device=device)[:32] for store in stores]
    mean, std = 255 * torch.tensor([MEAN, STD], device=device)[..., None, None]
    pixels = stores[0].permute(0, 2, 3, 1).contiguous().cpu().numpy()
    steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    one, listed = (
        transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]),
        rows[0].tolist() * 2,
    )
    options = {"mean": MEAN, "std": STD, "padding": 4, "flip": True, "memory_format": layout}
    compiled, ready = torch.compile(batched), stores[0][:64]
    contenders = {
        timing.OURS: lambda: ck.assemble_batch(stores, rows, rng=rng, **options),
        "batched torch": lambda: batched(stores, rows, mean, std, layout),
        "`torch.compile`": lambda: compiled(stores, rows, mean, std, layout),
        "floor: one `float()`": ready.float,
    }
    contenders = timing.with_replays(contenders, device)
    contenders["torchvision, image by image"] = lambda: torch.stack(
        [one(Image.fromarray(pixels[row])) for row in listed]
    ).to(device, memory_format=layout)
    compare(f"`assemble_batch`, 32 + 32 CIFAR images, crop and flip, {name}", contenders)
