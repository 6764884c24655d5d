"""One writer to a run's folder. The system frees the lock of a process that is killed."""

import errno
from pathlib import Path

import filelock

from cltrain.errors import InputError, notify

LOCK = ".lock"
_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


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
