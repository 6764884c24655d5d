"""The loop's own metrics on every task after every task, and the file that a report reads."""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from clkernels.integrations.files import write_whole
from clkernels.integrations.fingerprint import fingerprint

Score = Callable[[Any], Mapping[str, Any]]
"""Gets a task's evaluation set, and returns the loop's metrics on it."""

FILE = "scores.json"
_FORMAT = 1


class Scoreboard:
    """The evaluation sets stay in this process, and are given again when a run is run again."""

    def __init__(self) -> None:
        self.sets: dict[int, Any] = {}
        self.rows: list[list[dict[str, float | None] | None]] = []
        self.fingerprints: list[str | None] = []
        self.config: dict[str, Any] = {}
        """The options of the first task."""

    def add_row(self, score: Score | None) -> None:
        tasks = range(len(self.rows) + 1)
        self.fingerprints.append(fingerprint(self.sets.get(tasks[-1])))
        self.rows.append([None] * len(tasks))  # The task has ended even if scoring fails.
        given = {id(self.sets[task]): self.sets[task] for task in tasks if task in self.sets}
        scored = {key: _numbers(score(data)) for key, data in given.items()} if score else {}
        self.rows[-1] = [scored.get(id(self.sets.get(task))) for task in tasks]

    def refuse_another_run(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if (file := folder / FILE).exists():
            try:
                config = json.loads(file.read_bytes())["config"]
            except (ValueError, KeyError, TypeError):
                config = None
            if config != json.loads(json.dumps(self.config)):
                raise FileExistsError(
                    f"{file} is of a run with other options or another seed: choose another out="
                )

    def write(self, folder: Path) -> None:
        contents = {"format": _FORMAT, **self.state_dict()}
        text = json.dumps(contents, indent=1) + "\n"
        write_whole(folder / FILE, lambda stream: stream.write(text.encode()))

    def state_dict(self) -> dict[str, Any]:
        return {"config": self.config, "tasks": list(self.fingerprints), "scores": list(self.rows)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.config, self.fingerprints = state["config"], list(state["tasks"])
        self.rows = list(state["scores"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sets": {}}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    found = {name: float(x) for name, x in metrics.items() if isinstance(x, numbers.Real)}
    return {name: x if math.isfinite(x) else None for name, x in found.items()}
