"""One sweep to a folder. A sweep may grow by seeds and settings, and have many processes."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from cltrain.errors import InputError
from cltrain.options import sweep_file
from cltrain.progress import display
from cltrain.store.folder import FolderBusy, FolderLock, write_whole
from cltrain.sweep import reuse
from cltrain.sweep.job import Job

# While a sweep runs, a hidden and locked folder holds this file.
_REQUESTS = "requests.json"


@contextlib.contextmanager
def claimed(root: Path, jobs: Sequence[Job], *, are_trials: bool) -> Iterator[None]:
    """Refuses a folder that holds the runs of another sweep, or in which one is at work."""
    if not jobs or display.is_follower():
        yield
        return
    wanted = {_setting(root, job.folder): job.request for job in jobs}
    stem = f".{'tuning' if are_trials else 'sweep'}-"
    own = root / f"{stem}{jobs[0].start}"
    with contextlib.ExitStack() as stack:
        # Finished results may lie in a folder that cannot be written to.
        with contextlib.suppress(InputError, OSError):
            stack.callback(shutil.rmtree, own, ignore_errors=True)
            stack.enter_context(FolderLock(own)).take()
            write_whole(own / _REQUESTS, lambda file: file.write(json.dumps(wanted).encode()))
        # Each sweep claims before it looks, so of two that start together at least one stops.
        for claim in root.glob(f"{stem}*/{_REQUESTS}"):
            if claim.parent != own:
                _check(root, wanted, _at_work(claim), needs_overlap=not are_trials)
        own_folders = {job.folder for job in jobs}
        places = [f"{sweep_file.FOLDER}/**"] if are_trials else ["seed-*", "*/seed-*"]
        stored = [
            (file.parent, request)
            for place in places
            for file in sorted(root.glob(f"{place}/{reuse.REQUEST}"))
            if (request := reuse.request_in(file.parent)) is not None
            and not (jobs[0].overwrite and file.parent in own_folders)
        ]
        # `Reuse` compares the sweep's own folders, and has more to say about them.
        others = [(_setting(root, f), request) for f, request in stored if f not in own_folders]
        _check(root, wanted, others, needs_overlap=not are_trials and len(others) == len(stored))
        yield


def _setting(root: Path, folder: Path) -> str:
    return folder.parent.relative_to(root).as_posix()


def _at_work(claim: Path) -> list[tuple[str, reuse.Request]]:
    """The requests of a sweep that is running. The claim of one that was killed is removed."""
    with contextlib.suppress(InputError, OSError), FolderLock(claim.parent) as lock:
        try:
            lock.take()
        except FolderBusy:
            return list(json.loads(claim.read_bytes()).items())
        shutil.rmtree(claim.parent)
    return []


def _check(
    root: Path,
    wanted: dict[str, reuse.Request],
    others: list[tuple[str, reuse.Request]],
    *,
    needs_overlap: bool,
) -> None:
    def refuse(cause: str) -> InputError:
        return InputError(f"{root} holds another sweep: {cause}. Choose another --out")

    for setting, request in others:
        if setting in wanted and (what := reuse.difference(request, wanted[setting], "seed")):
            raise refuse(f"{root / setting} has runs {what}")
    shared = (
        not reuse.difference(request, own, "seed")
        for _, request in others
        for own in wanted.values()
    )
    if needs_overlap and others and not any(shared):
        raise refuse(f"none of its settings, such as {others[0][0]}, is among those asked for")
