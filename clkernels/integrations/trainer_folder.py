"""The `output_dir` of transformers' `Trainer`, which all tasks may share.

checkpoint-N/   of the task that trains, as `Trainer` names them
task-K/         the end of task K, and that task's checkpoints once the next has saved
replaced-N/     what another run, or an abandoned part of this one, had left
"""

import itertools
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from clkernels.integrations.files import write_whole
from clkernels.integrations.history import Checkpoint

STATE_FILE = "continual.pt"
LAST_WRITTEN = "trainer_state.json"
"""`Trainer` writes it last, so a checkpoint is whole if it is."""


def write(folder: Path, contents: dict[str, Any]) -> None:
    write_whole(folder / STATE_FILE, lambda stream: torch.save(contents, stream))


def read(folder: Path) -> Checkpoint:
    state = _load(folder, mmap=False)
    return Checkpoint(str(folder), state, state.pop("trainer", {}))


def _load(folder: Path, *, mmap: bool) -> dict[str, Any]:
    if not (file := folder / STATE_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} has no {STATE_FILE}, so the earlier tasks would be lost: resume from a "
            "checkpoint that ContinualTrainer wrote without save_only_model"
        )
    return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)


def end_folder(output: Path, task: int) -> Path:
    return output / f"task-{task}"


def end_of(checkpoint: Path, task: int) -> Checkpoint | None:
    """The end of a task of the run that wrote the checkpoint."""
    output = checkpoint.resolve().parent
    output = output.parent if re.fullmatch(r"task-\d+", output.name) else output
    return read(folder) if ((folder := end_folder(output, task)) / STATE_FILE).is_file() else None


def latest(output: Path, *, ends_only: bool) -> Checkpoint | None:
    """The one that has come furthest. Of equals, a task's end comes first."""
    ends = [folder for folder in _numbered(output, "task").values() if _has_state(folder)]
    whole = [] if ends_only else list(filter(_is_whole, _numbered(output, "checkpoint").values()))
    folders = [*ends[-1:], *filter(_has_state, whole[:-1]), *whole[-1:]]
    return read(max(folders, key=_counts)) if folders else None


def make_room(output: Path, counts: tuple[int, int], *, keeps_all: bool) -> None:
    """Moves away whatever a task that starts at these counts could be mistaken for.

    Args:
        counts: the tasks that have ended, and the steps since.
        keeps_all: whether the last task's checkpoints are kept beside its end.
    """
    tasks, steps = counts
    taken = (output / f"replaced-{number}" for number in itertools.count(1))
    replaced, end = next(free for free in taken if not free.exists()), end_folder(output, tasks - 1)
    for task, folder in reversed(_numbered(output, "task").items()):
        if task >= tasks and _has_state(folder):
            _move(folder, replaced)
    for folder in _numbered(output, "checkpoint").values():
        stored = _counts(folder) if _has_state(folder) and _is_whole(folder) else None
        if steps and stored and (tasks, 1) <= stored <= counts:
            continue
        is_last_tasks = stored and (tasks - 1, 1) <= stored <= (tasks, 0) and _has_state(end)
        if is_last_tasks and not keeps_all:
            shutil.rmtree(folder)
        else:
            _move(folder, end if is_last_tasks and not (end / folder.name).exists() else replaced)


def _move(folder: Path, into: Path) -> None:
    into.mkdir(exist_ok=True)
    folder.rename(into / folder.name)


def _numbered(output: Path, stem: str) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"{stem}-(\d+)", path.name), path) for path in output.glob("*/"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _has_state(folder: Path) -> bool:
    return (folder / STATE_FILE).is_file()


def _is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / LAST_WRITTEN).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _counts(folder: Path) -> tuple[int, int]:
    return _load(folder, mmap=True)["counts"]
