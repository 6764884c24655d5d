"""A run's folder: it has one writer, files appear whole, and none is replaced unasked."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import filelock

from cltrain.errors import InputError, StorageError, notify

RESULTS = "results.json"
CHECKPOINT = "checkpoint.pt"
PREVIOUS = "checkpoint.previous.pt"
TENSORBOARD = "tensorboard"
WANDB_ID, MLFLOW_ID = "wandb.id", "mlflow.id"
NOTE = "sweep-note.json"
LOCK = ".lock"
_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


def claim(folder: Path, *, overwrite: bool, resumes: bool = False) -> None:
    """Prepares the folder, so that a run that could not write to it fails before training."""
    if not (overwrite or resumes):
        check_unused(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if overwrite and not resumes:  # in this order, what is left at any moment is of one run
            for name in (PREVIOUS, CHECKPOINT, RESULTS, NOTE, WANDB_ID, MLFLOW_ID):
                (folder / name).unlink(missing_ok=True)
            for log in folder.glob(f"{TENSORBOARD}/events.out.tfevents.*"):
                log.unlink()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def check_unused(folder: Path) -> None:
    """Refuses a folder that holds the results or the checkpoints of a run."""
    if any((folder / name).exists() for name in (RESULTS, CHECKPOINT, PREVIOUS)):
        goes_on = ", --resume" if checkpoint_in(folder) else ""
        raise InputError(
            f"{folder} already holds results: choose another --out{goes_on}, or --overwrite"
        )


def checkpoint_in(folder: Path) -> Path | None:
    """The latest checkpoint. A run killed between two renames leaves only the previous one."""
    return next(
        (file for name in (CHECKPOINT, PREVIOUS) if (file := folder / name).is_file()), None
    )


def write_whole(
    file: Path, fill: Callable[[BinaryIO], object], *, keep_as: str | None = None
) -> None:
    """Writes a file whole or not at all. The file that it replaces may be kept as `keep_as`."""
    partial = file.with_name(file.name + ".partial")
    try:
        with partial.open("wb") as stream:
            fill(stream)
            stream.flush()
            os.fsync(stream.fileno())
        if keep_as is not None and file.exists():
            file.replace(file.with_name(keep_as))
        partial.replace(file)
    except (OSError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        # torch hides a failed write behind an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"cannot write {file}: {cause.strerror}."
        if checkpoint_in(file.parent):
            message += " The last checkpoint is intact: --resume goes on from it."
        raise StorageError(message) from error


class FolderBusy(InputError):
    """Another process is writing to the folder."""


class FolderLock:
    """The lock of a folder. Entering its block does not take it, but leaving the block frees it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.is_held = folder, False
        self._lock = filelock.FileLock(folder.absolute() / LOCK)

    def __enter__(self) -> "FolderLock":
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self.is_held = False

    def take(self, *, waits: bool = False) -> None:
        """Takes the lock, unless it is held already. It makes the folder if there is none."""
        if self.is_held:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=-1 if waits else 0, poll_interval=0.2)
        except filelock.Timeout:
            raise FolderBusy(
                f"another run is writing to {self.folder}: choose another --out, or let it end"
            ) from None
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
                raise InputError(f"cannot write to {self.folder}: {error.strerror}") from error
            notify("this file system has no locks, so start only one process on each folder")
        self.is_held = True
