"""The options that say where a sweep's runs take place. None of them changes a result."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from cltrain.config.fields import Count, Size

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
