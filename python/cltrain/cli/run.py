"""`clkernels run`: one run, or a sweep."""

import functools
import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltrain.config import sweep
from cltrain.config.options import INCIDENTAL, Config
from cltrain.config.settings import Settings
from cltrain.errors import DivergedError, InputError
from cltrain.output import results, storage
from cltrain.strategy.registry import class_name
from cltrain.strategy.resolving import resolve

# Beside a sweep's results: the options as they were asked for, before the data resolved the rest.
_REQUEST = "request.json"
_MAY_DIFFER = INCIDENTAL - {"dataset", "preset"}


@dataclass(frozen=True)
class _Manner:
    """How a run treats folders. None of it is an option of the experiment."""

    overwrite: bool
    resume: bool
    continue_from: Path | None


def main(
    out: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    continue_from: str | None = None,
    config: str | None = None,
    **flags: Any,
) -> int:
    """Trains one run or a whole sweep, and prints the results."""
    stored = {} if config is None else sweep.read_config(Path(config).expanduser())
    stored_out = stored.pop("out", None)
    folder = Path(str(out or stored_out)).expanduser() if out or stored_out else None
    manner = _Manner(overwrite, resume, Path(continue_from).expanduser() if continue_from else None)
    try:
        planned = sweep.plan(stored, flags, resolve)
        if isinstance(planned, dict) and not (resume or continue_from):
            method = resolve(planned).config.method
            folder = folder or _new_folder(method)
    except InputError as error:
        if config is None:
            raise
        raise InputError(f"{error} (with {config})") from error
    if isinstance(planned, dict):
        if folder is None and resume:
            raise InputError("--resume needs the --out of the run")
        return _run_one(planned, folder or _new_folder("continued"), manner)
    if continue_from or (resume and overwrite):
        raise InputError("a sweep takes no --continue-from, nor --resume with --overwrite")
    if folder is None:  # a config's folder keeps its name, so that running it again goes on
        method = planned[0].settings.config.method
        folder = Path("runs", Path(config).stem) if config else _new_folder(method)
    return _run_all(planned, folder, overwrite)


def _run_one(options: dict[str, Any], folder: Path, manner: _Manner) -> int:
    from cltrain import runner
    from cltrain.output import display

    try:
        outcome = runner.execute(runner.Request(options, folder, **vars(manner)), progress=True)
    except DivergedError as error:
        display.show_results(error.results, folder)
        raise
    display.show_results(outcome, folder)
    return 0


def _run_all(planned: list[sweep.Planned], root: Path, overwrite: bool) -> int:
    done = [None if overwrite else _done(run, root / run.folder) for run in planned]
    from cltrain import runner
    from cltrain.output import display

    console = display.console(stderr=True)
    outcomes: dict[str, list[dict[str, Any]]] = {}
    for number, (run, outcome) in enumerate(zip(planned, done, strict=True), 1):
        folder = root / run.folder
        state = "" if outcome is None else ": done already"
        console.print(f"run {number}/{len(planned)}, {folder}{state}", soft_wrap=True)
        if outcome is None:
            begin = functools.partial(_note_request, run.settings, folder)
            resumes = not overwrite and storage.checkpoint_in(folder) is not None
            request = runner.Request(run.options, folder, overwrite=not resumes, resume=resumes)
            try:
                outcome = runner.execute(request, progress=True, on_start=begin)
            except DivergedError as error:
                console.print(str(error))
                outcome = error.results
        outcomes.setdefault(run.name, []).append(outcome)
    display.show_sweep(outcomes, root)
    return int(any(each["status"] == "diverged" for runs in outcomes.values() for each in runs))


def _note_request(settings: Settings, folder: Path) -> None:
    data = json.dumps(settings.as_dict()).encode()
    storage.write(folder / _REQUEST, lambda stream: stream.write(data))


def _done(run: sweep.Planned, folder: Path) -> dict[str, Any] | None:
    """The run's results, if it has ended. Those of other options are never taken for its own."""
    if not ((folder / storage.RESULTS).exists() or storage.checkpoint_in(folder)):
        return None
    remedy = "choose another --out, or --overwrite"
    try:
        earlier = dict(json.loads((folder / _REQUEST).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder} holds results that no sweep left there: {remedy}") from error
    wanted = json.loads(json.dumps(run.settings.as_dict()))
    earlier = vars(Config()) | earlier  # An option that came later had its default.
    for key in sorted(earlier.keys() & wanted.keys() - _MAY_DIFFER):
        if _differ(earlier[key], wanted[key]):
            raise InputError(
                f"{folder} holds results for {key} {earlier[key]}, not {wanted[key]}: {remedy}"
            )
    if not (folder / storage.RESULTS).exists():
        return None
    outcome = results.read(folder / storage.RESULTS)
    return None if outcome["status"] == "unfinished" else outcome


def _differ(earlier: Any, wanted: Any) -> bool:
    """An option that came after the earlier run counts as the same while it is off."""
    if not (isinstance(earlier, dict) and isinstance(wanted, dict)):
        return bool(earlier != wanted)
    changed = (_differ(earlier[k], v) if k in earlier else bool(v) for k, v in wanted.items())
    return any(changed) or not earlier.keys() <= wanted.keys()


def _new_folder(method: str) -> Path:
    stem = f"{class_name(method)}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())
