"""A step's time and the peak memory, at ten times the tasks, the buffer or the samples.

DER++ trains the MLP on made-up CIFAR-100. The samples count twice in the peak, because the caller
keeps its tensors while the tasks hold a copy.
"""

import math
import statistics

import torch

import cltrain
from bench.rows import Table
from bench.runs.protocol import in_new_process, made_up, peak_mebibytes

SHAPE, CLASSES, STEPS, ROUNDS = (3, 32, 32), 100, 3000, 3
CASES = [(5, 5000, 16_000), (50, 5000, 16_000), (5, 50_000, 16_000), (5, 5000, 160_000)]


def measure(tasks: int, buffer: int, samples: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    outcome = cltrain.run(
        method="derpp",
        dataset=made_up(samples, SHAPE, CLASSES),
        tasks=tasks,
        buffer_size=buffer,
        steps=STEPS // tasks,
        device="cpu",
    )
    return outcome["train_seconds"] / outcome["steps"], peak_mebibytes()


if __name__ == "__main__":
    rounds = [[in_new_process(measure, *case) for case in CASES] for _ in range(ROUNDS)]
    table = Table("scale")
    for (tasks, buffer, samples), runs in zip(CASES, zip(*rounds, strict=True), strict=True):
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        stored = (samples + buffer) * (math.prod(SHAPE) + 8) + buffer * 4 * CLASSES
        table.add(
            threads=1,
            tasks=tasks,
            buffer=buffer,
            samples=samples,
            step_ms=f"{1e3 * seconds:.2f}",
            stored_mib=round(stored / 2**20),
            peak_mib=round(peak),
        )
