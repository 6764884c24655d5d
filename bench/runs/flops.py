"""A run's FLOPs beside those of torch's counter, and the time that counting takes.

Under torch's counter our kernels give way to torch's own, so it sees the plain model. Its attention
is the unfused one there, since it has no formula for the CPU's fused kernel.
"""

import time
import warnings
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import cltrain
from bench.rows import Table
from cltrain.training.trainer import Trainer

VIT = {"model": "vit_tiny_patch16_224", "weights": "random"}
# The options, the images' side, each class's samples, and the rounds of timing.
CASES: list[tuple[dict[str, Any], int, int, int]] = [
    ({"method": "derpp", "model": "mlp"}, 16, 1000, 9),
    ({"method": "derpp", "model": "resnet18"}, 32, 12, 5),
    ({"method": "finetune", **VIT}, 224, 2, 5),
]


def trained(options: dict[str, Any], *, under_torch: bool = False) -> tuple[int, float]:
    """The FLOPs of a run's training, and the processor's time for it."""
    train_task, flops, seconds = Trainer.train_task, [], []

    def measured(trainer: Trainer, task: Any) -> None:
        start = time.process_time()
        if under_torch:
            with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
                train_task(trainer, task)
            flops.append(counter.get_total_flops())
        else:
            train_task(trainer, task)
        seconds.append(time.process_time() - start)

    with mock.patch.object(Trainer, "train_task", measured):
        results = cltrain.run(tasks=2, epochs=1, batch_size=8, device="cpu", **options)
    return sum(flops) if under_torch else results["flops"], sum(seconds)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    table = Table("flops")
    for case, side, samples, rounds in CASES:
        images = torch.randint(256, (4 * samples + 4, side, side, 3), dtype=torch.uint8)
        labels = torch.arange(len(images)) % 4
        data = images[4:], labels[4:], images[:4], labels[:4]
        counting, plain = (case | {"dataset": data, "count_flops": on} for on in (True, False))
        pairs = [(trained(counting), trained(plain)) for _ in range(rounds)]
        ours, theirs = pairs[0][0][0], trained(plain, under_torch=True)[0]
        slowdown = min(own[1] for own, _ in pairs) / min(other[1] for _, other in pairs)
        table.add(
            method=case["method"],
            model=case["model"],
            flops=ours,
            torch_flops=theirs,
            ratio=f"{ours / theirs:.4f}",
            time_ratio=f"{slowdown:.3f}",
        )
