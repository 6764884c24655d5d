"""`clkernels run`: one run, or a sweep."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltrain.errors import DivergedError, InputError
from cltrain.options import sweep_file
from cltrain.strategy.registry import class_name
from cltrain.strategy.suiting import resolve
from cltrain.sweep import launchers, study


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
    stored = {} if config is None else sweep_file.read_config(Path(config).expanduser())
    stored_out = stored.pop("out", None)
    folder = Path(str(out or stored_out)).expanduser() if out or stored_out else None
    manner = _Manner(overwrite, resume, Path(continue_from).expanduser() if continue_from else None)
    asked = stored | flags
    if str(asked.get("jobs", 1)) != "1" and asked.get("launcher", "local") == "local":
        launchers.warm_up()
    try:
        planned = study.plan(stored, flags)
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
        method = planned.runs[0].method
        folder = Path("runs", Path(config).stem) if config else _new_folder(method)
    from cltrain.sweep.stages import Sweep

    return Sweep(planned, folder, overwrite).run()


def _run_one(options: dict[str, Any], folder: Path, manner: _Manner) -> int:
    from cltrain import runner
    from cltrain.progress import display
    from cltrain.training import process

    try:
        with process.owning_process():
            outcome = runner.execute(runner.Request(options, folder, **vars(manner)), progress=True)
    except DivergedError as error:
        display.show_results(error.results, folder)
        raise
    display.show_results(outcome, folder)
    return 0


def _new_folder(method: str) -> Path:
    stem = f"{class_name(method)}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())
