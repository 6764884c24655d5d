"""Where a CPU step's time goes, in the second task of a run of DER++ at batch 32 + 32 + 32."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import clkernels as ck
import cltrain
from bench.accuracy.study import print_head, print_row
from bench.runs.protocol import made_up
from cltrain.models.network import Network
from cltrain.training.objective import Objective
from cltrain.training.optimizers import QuickSGD
from cltrain.training.stepper import Stepper
from cltrain.training.trainer import Trainer

# A call's time, less that of the listed calls within it, counts for its part.
PARTS: dict[str, list[tuple[Any, str]]] = {
    "Model": [(Network, "__call__"), (torch.Tensor, "backward")],
    "Data": [(Trainer, "_train_epochs"), (Objective, "draw"), (ck.nn.ReplayBuffer, "add")],
    "Method": [(Stepper, "device_step"), (Stepper, "backward"), (ck.optim.Refresh, "_refresh")],
    "Optimizer": [(QuickSGD, "step")],
}
CASES = [
    ("slim-resnet18", (3, 32, 32), "diagonal", 20),
    ("slim-resnet18", (3, 32, 32), "none", 20),
    ("mlp", (1, 28, 28), "diagonal", 3000),
    ("mlp", (1, 28, 28), "none", 3000),
]


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.last_task = self.seconds
        self.open: list[str] = []
        self.since = 0.0

    def _book(self) -> None:
        now = time.perf_counter()
        if self.open:
            self.seconds[self.open[-1]] += now - self.since
        self.since = now

    def timed(self, part: str, function: Callable[..., Any], is_task: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if is_task:
                self.last_task = self.seconds = collections.defaultdict(float)
            self._book()
            self.open.append(part)
            outcome = function(*arguments, **keywords)
            self._book()
            self.open.pop()
            if is_task:
                self.seconds = collections.defaultdict(float)
            return outcome

        return call


def measure(model: str, shape: tuple[int, ...], refresh: str, steps: int) -> dict[str, float]:
    clock, options = Clock(), {"method": "derpp", "refresh": refresh, "steps": steps, "tasks": 2}
    with contextlib.ExitStack() as stack:
        for part, calls in PARTS.items():
            for owner, name in calls:
                timed = clock.timed(part, getattr(owner, name), owner is Trainer)
                stack.enter_context(mock.patch.object(owner, name, timed))
        cltrain.run(model=model, dataset=made_up(2048, shape, 10), device="cpu", **options)  # type: ignore[arg-type]
    return clock.last_task


if __name__ == "__main__":
    print_head("Model", "Refresh", "ms a step", *PARTS, "Outside the model")
    for model, shape, refresh, steps in CASES:
        seconds = measure(model, shape, refresh, steps)
        total = sum(seconds.values())
        shares = [seconds[part] / total for part in PARTS]
        percentages = (f"{share:.1%}" for share in (*shares, 1 - shares[0]))
        print_row(f"`{model}`", refresh, f"{1e3 * total / steps:.3g}", *percentages)
