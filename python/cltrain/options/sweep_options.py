"""A sweep's own options: where its runs take place, and how its table looks."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cltrain.errors import InputError, check_known
from cltrain.options.fields import Count, Size
from cltrain.options.run import ORDER

# Each of these becomes part of a line of the job's script.
Word = Annotated[str, "one word", lambda value: re.fullmatch(r"[^\s'\"`$\\#]+", value)]


@dataclass(frozen=True)
class Launch:
    """The flags --jobs and --launcher."""

    jobs: Count | None = None
    """Runs at a time. If not given: one on this machine, and as many as Slurm allows."""
    launcher: Literal["local", "slurm"] = "local"
    """local runs a sweep on this machine. slurm submits it as a job array."""


@dataclass(frozen=True)
class SlurmOptions:
    """The --slurm.* flags, for each run's job."""

    partition: Word | None = None
    """The partition. If not given: the cluster's default."""
    account: Word | None = None
    """The account to charge."""
    qos: Word | None = None
    """The quality of service."""
    constraint: Word | None = None
    """The features that the node must have."""
    minutes: Annotated[int, "at least 2", lambda value: value >= 2] = 240
    """The time limit. A run that reaches it saves a checkpoint, and is queued again."""
    requeues: Size = 20
    """How often a run may reach the time limit."""
    gpus: Size | None = None
    """GPUs. If not given: one, or none with --device cpu."""
    cpus: Count = 4
    """Cores."""
    memory: Count | None = None
    """Gigabytes of memory. If not given: the cluster's default."""


Metric = Literal[
    "class-il", "task-il", "accuracy", "average-incremental", "auc", "forgetting", "time", "memory"
]


@dataclass(frozen=True)
class Layout:
    """The `table.*` keys of a sweep file, which are also flags of `clkernels report`."""

    columns: tuple[str, ...] = ()
    """The options whose values get columns of their own, beside the data sets and protocols. If
    not given: the buffer's size, where a method has several."""
    metrics: tuple[Metric, ...] = ()
    """The figures in each column. If not given: the accuracies, the time and the memory."""

    def columns_among(self, options: Collection[str]) -> list[str]:
        """The columns' options as their keys are spelled. Each must be one of `options`."""
        keys = [name.lower().lstrip("-").replace("-", "_") for name in self.columns]
        known = sorted(set(options) - {"seed", *ORDER})  # A cell is a mean over these.
        for key in keys:
            check_known("option in table.columns", key, known)
        return keys


def names_from(given: Any) -> dict[str, str]:
    """Checks the names that a user has given to rows and columns."""
    if not isinstance(given, Mapping) or not all(
        isinstance(text, str) for pair in given.items() for text in pair
    ):
        raise InputError("names must hold lines such as `derpp: DER++`")
    return dict(given)
