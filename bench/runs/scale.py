"""A step's time and the peak memory, at ten times the tasks, the buffer or the samples."""

import math
import statistics

import torch

import cltrain
from bench.accuracy.study import print_head, print_row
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
    print_head("Tasks", "Buffer", "Samples", "ms a step", "Samples and buffer, MiB", "Peak MiB")
    for (tasks, buffer, samples), runs in zip(CASES, zip(*rounds, strict=True), strict=True):
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        stored = (samples + buffer) * (math.prod(SHAPE) + 8) + buffer * 4 * CLASSES
        cells = f"{1e3 * seconds:.2f}", round(stored / 2**20), round(peak)
        print_row(tasks, f"{buffer:,}", f"{samples:,}", *cells)
