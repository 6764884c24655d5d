"""How a whole run's time grows with ten times the tasks, or ten times the classes."""

import tempfile
import time
import warnings
from typing import Any

import torch

import cltrain
from bench.accuracy.study import print_head, print_row

# For each of the tasks and the classes: a small run, and one with ten times as many.
SIZES = {"tasks": [(20, 40), (200, 400)], "classes": [(2, 2000), (2, 20_000)]}


def seconds(method: str, tasks: int, classes: int) -> float:
    """Each class has four training and two test samples of 32 numbers."""
    data: list[Any] = []
    for count in (4, 2):
        data += torch.randn(count * classes, 32), torch.arange(count * classes) % classes
    options = {"method": method, "tasks": tasks, "epochs": 1, "buffer_size": 2 * classes}
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        cltrain.run(dataset=data, out=out, batch_size=256, device="cpu", **options)  # type: ignore[arg-type]
        return time.perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_head("Ten times the", "Method", "Seconds before", "Seconds after", "Ratio")
    for what, sizes in SIZES.items():
        for method in ("er", "icarl"):
            seconds(method, 2, 4)
            small, large = (seconds(method, *size) for size in sizes)
            print_row(what, f"`{method}`", f"{small:.2f}", f"{large:.2f}", f"{large / small:.0f}")
