"""How the time of a whole run grows with its tasks, if it is scored at the end or after each.

A task has two classes of 16 training and 4 test samples, which are vectors of 32 numbers. It takes
four steps. The run writes its checkpoints and results as usual.
"""

import argparse
import tempfile
import time
import warnings
from typing import Any

import torch

import cltrain
from bench.rows import Table

TASKS = 100, 200, 400, 800


def seconds(method: str, tasks: int, score_after: str) -> float:
    """The processor's time for one run."""
    generator, classes = torch.Generator().manual_seed(0), 2 * tasks
    centres = torch.randn(classes, 32, generator=generator)
    data: list[Any] = []
    for count in (16, 4):
        labels = torch.arange(count * classes) % classes
        data += centres[labels] + 0.3 * torch.randn(len(labels), 32, generator=generator), labels
    options = {"method": method, "tasks": tasks, "score_after": score_after, "device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        cltrain.run(dataset=data, out=out, epochs=1, batch_size=8, **options)
        return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["er", "ncm"])
    parser.add_argument("--score-after", nargs="+", default=["last", "all"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = Table("many_tasks")
    for method in arguments.methods:
        seconds(method, 2, "all")
        for score_after in arguments.score_after:
            for tasks in TASKS:
                taken = seconds(method, tasks, score_after)
                cells = {"seconds": f"{taken:.2f}", "ms_a_task": f"{1e3 * taken / tasks:.1f}"}
                table.add(method=method, score_after=score_after, tasks=tasks, **cells)
