"""One run of a sweep, in whichever process gets it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cltrain import runner
from cltrain.errors import DivergedError, RunError, StorageError
from cltrain.progress import display
from cltrain.store import notes, results
from cltrain.store.folder import FolderBusy, FolderLock, checkpoint_in
from cltrain.strategy.resolving import resolve_for_data
from cltrain.sweep import reuse


class Ending(NamedTuple):
    """How a job ended. It holds only what the sweep needs, since there may be thousands."""

    status: Literal["finished", "diverged", "failed", "busy"]
    figures: dict[str, Any] | None = None
    """The `summary` of a finished run."""
    error: str = ""
    reused: bool = False

    @classmethod
    def of(cls, outcome: dict[str, Any], *, reused: bool = False) -> "Ending":
        """The ending of a run that has these results."""
        if outcome["status"] != "finished":
            return cls("diverged", error=str(outcome.get("error", "it diverged")), reused=reused)
        return cls("finished", results.summarize(outcome), reused=reused)


@dataclass(frozen=True)
class Job:
    """A run and its folder, as plain values that can be sent to another process."""

    options: dict[str, Any]
    folder: Path
    note: notes.Note
    request: reuse.Specification
    """The options, weights and code as they were when the sweep started."""
    overwrite: bool

    @property
    def start(self) -> str:
        """Tells this start of the sweep from others."""
        return self.request["start"]

    def replaces(self) -> bool:
        """Whether what the folder holds is from before this start, and is to be overwritten."""
        return self.overwrite and not reuse.began_in(self.folder, self.start)


def carry_out(job: Job, *, progress: bool = False, device: str | None = None) -> Ending:
    """Trains or resumes the run, unless it has ended or another process is at it."""
    if display.is_under_torchrun():  # All ranks must take part, and the runner locks for them.
        return _train(job, None, job.overwrite, progress, device)
    with FolderLock(job.folder) as lock:
        try:
            lock.take()
        except FolderBusy:
            return Ending("busy")
        replaces = job.replaces()
        if not replaces and (
            outcome := reuse.Reuse().ended(resolve_for_data(job.options), job.request, job.folder)
        ):
            return Ending.of(outcome, reused=True)
        return _train(job, lock, replaces, progress, device)


def _train(
    job: Job, lock: FolderLock | None, replaces: bool, progress: bool, device: str | None
) -> Ending:
    settings = resolve_for_data(job.options)
    if reuse.digests(settings, job.start) != job.request["code"]:
        return Ending("failed", error="its code was edited while the sweep ran")

    def begin(_trainer: object) -> None:
        reuse.note_request(job.request, job.folder)
        notes.write(job.note, job.folder)

    options = job.options
    if device is not None and settings.config.device in ("auto", "cuda"):
        options = options | {"device": device}
    resumes = not replaces and checkpoint_in(job.folder) is not None
    request = runner.Request(
        options, job.folder, overwrite=not resumes, resume=resumes, lock=lock, owns_process=True
    )
    try:
        return Ending.of(runner.execute(request, progress=progress, on_start=begin))
    except DivergedError as error:
        return Ending.of(error.results)
    except StorageError:
        raise  # The next run would meet the same full disk.
    except RunError as error:
        return Ending("failed", error=str(error))
