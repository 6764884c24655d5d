"""How the time of a whole run grows with its tasks, if it is scored at the end or after each.

A task has two classes of 16 training and 4 test samples, which are vectors of 32 numbers. It takes
four steps. The run writes its checkpoints and results as usual. With new classes in each task the
model's head grows with the tasks, and so does each step. Permuted tasks leave it as it is.
"""

import tempfile
import time
import warnings
from typing import Any

import torch

import cltrain
from bench.rows import Table

CASES = [
    ("er", "permuted", "last"),
    ("er", "classes", "last"),
    ("ncm", "classes", "last"),
    ("er", "classes", "all"),
]


def seconds(tasks: int, method: str, scenario: str, score_after: str) -> float:
    """The processor's time for one run."""
    generator, classes = (
        torch.Generator().manual_seed(0),
        2 * (tasks if scenario == "classes" else 1),
    )
    centres = torch.randn(classes, 32, generator=generator)
    data: list[Any] = []
    for count in (16, 4):
        labels = torch.arange(count * classes) % classes
        data += centres[labels] + 0.3 * torch.randn(len(labels), 32, generator=generator), labels
    options: dict[str, Any] = {
        "method": method,
        "tasks": tasks,
        "scenario": scenario,
        "score_after": score_after,
        "device": "cpu",
    }
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        cltrain.run(dataset=data, out=out, epochs=1, batch_size=8, **options)
        return time.process_time() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    table = Table("many_tasks")
    for case in CASES:
        seconds(2, *case)
        for tasks in (100, 200, 400, 800):
            taken = seconds(tasks, *case)
            named = dict(zip(("method", "scenario", "score_after"), case, strict=True))
            cells = {"seconds": f"{taken:.2f}", "ms_a_task": f"{1e3 * taken / tasks:.1f}"}
            table.add(**named, tasks=tasks, **cells)
