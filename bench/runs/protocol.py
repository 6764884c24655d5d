"""What all contenders of a whole run share: the data, the outcome, and a process of their own."""

import contextlib
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from bench.runs.cases import Case

MADE_UP = "made-up"
# What `clkernels run` tells glibc, so that a step does not fault its activations' pages in again.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
T = TypeVar("T")


class Samples(NamedTuple):
    images: Tensor
    """uint8, NCHW."""
    labels: Tensor


class Task(NamedTuple):
    number: int
    """Counted from 0."""
    classes: range
    train: Samples
    test: Samples


class Job(NamedTuple):
    case: Case
    arrays: tuple[Tensor, ...]
    """The training images, their labels, the test images and theirs."""
    device: str = "cpu"
    seed: int = 0

    def tasks(self) -> list[Task]:
        """On the device."""
        tasks, size = [], self.case.classes // self.case.tasks
        for number in range(self.case.tasks):
            parts = []
            for images, labels in (self.arrays[:2], self.arrays[2:]):
                own = labels // size == number
                parts.append(Samples(images[own].to(self.device), labels[own].to(self.device)))
            tasks.append(Task(number, range(number * size, (number + 1) * size), *parts))
        return tasks

    def clock(self) -> float:
        """The time at which the device has finished its work."""
        torch.zeros((), device=self.device).item()
        return time.perf_counter()


class Outcome(NamedTuple):
    train_seconds: float
    """The steps, and the method's own work at the start and the end of each task."""
    run_seconds: float | None
    """With building the model and all scoring. None where the scoring is not that of our runs."""
    steps: int
    accuracy: float | None
    """Class-IL after the last task."""


def made_up(samples: int, shape: tuple[int, ...], classes: int) -> tuple[Tensor, ...]:
    """Random images, for a benchmark that reports no accuracy."""
    inputs = torch.randint(256, (samples + classes, *shape), dtype=torch.uint8)
    labels = torch.arange(len(inputs)) % classes
    return inputs[:samples], labels[:samples], inputs[samples:], labels[samples:]


def arrays_of(case: Case, dataset: str) -> tuple[Tensor, ...]:
    """The case's samples: noise like CIFAR's images, or those of an npz file with NHWC bytes."""
    arrays: list[Tensor] = []
    for part, count in (("train", case.train_per_class), ("test", case.test_per_class)):
        if dataset == MADE_UP:
            arrays += made_up(count * case.classes, (3, 32, 32), case.classes)[:2]
            continue
        with np.load(dataset) as file:
            images, labels = file[f"x_{part}"], file[f"y_{part}"].reshape(-1)
        if images.dtype != np.uint8 or images.ndim not in (3, 4):
            raise ValueError(f"x_{part} of {dataset} must hold uint8 images, as NHWC or NHW")
        if absent := set(range(case.classes)) - set(labels.tolist()):
            raise ValueError(f"y_{part} of {dataset} has no class {min(absent)}")
        rows = np.concatenate([np.flatnonzero(labels == c)[:count] for c in range(case.classes)])
        chosen = torch.from_numpy(images[rows].reshape(len(rows), *images.shape[1:3], -1))
        arrays += chosen.permute(0, 3, 1, 2).contiguous(), torch.from_numpy(labels[rows]).long()
    return tuple(arrays)


@contextlib.contextmanager
def own_process(**variables: str) -> Iterator[Callable[..., Any]]:
    """Starts a process with these variables. What it yields calls a function there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, variables):
            pool.submit(int)  # The first call starts it.
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def in_new_process(measure: Callable[..., T], *arguments: Any) -> T:
    with own_process() as call:
        return call(measure, *arguments)


def peak_mebibytes(device: str = "cpu") -> float:
    """The process's, or on a GPU, torch's."""
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 2**20
    # getrusage would count the peak of the parent too.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
