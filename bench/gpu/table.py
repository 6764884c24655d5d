"""The table of results. Each row is saved at once, so a step that is cut short keeps its rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FAILED = "FAILED"


class Row(NamedTuple):
    what: str
    result: str
    target: str = ""
    verdict: str = ""
    """passed or FAILED for a check, and met or missed for a target of speed."""

    def line(self, step: str) -> str:
        cells = (" ".join(cell.replace("|", "\\|").split()) for cell in (step, *self))
        return f"| {' | '.join(cells)} |"


Rows = Iterator[Row]


def aimed(row: Row, target: str, met: bool) -> Row:
    return row._replace(target=target, verdict="met" if met else "missed")


def checked(what: str, result: object, holds: bool) -> Row:
    return Row(what, str(result), "", "passed" if holds else FAILED)


class Table:
    """The rows of every step that has run into a folder, which it writes out as gpu.md."""

    def __init__(self, folder: Path) -> None:
        self.stored, self.page = folder / "rows.json", folder / "gpu.md"

    def steps(self) -> dict[str, list[Row]]:
        stored = json.loads(self.stored.read_bytes()) if self.stored.exists() else {}
        return {step: [Row(*row) for row in rows] for step, rows in stored.items()}

    def start(self, step: str) -> None:
        self._write(self.steps() | {step: []})

    def add(self, step: str, row: Row) -> None:
        steps = self.steps()
        steps[step].append(row)
        self._write(steps)

    def _write(self, steps: dict[str, list[Row]]) -> None:
        # The script reads this file while a step writes it, and may end the step at any time.
        draft = self.stored.with_suffix(".part")
        draft.write_text(json.dumps(steps), encoding="utf-8")
        draft.replace(self.stored)
        lines = ["| Step | What | Result | Target | Verdict |", "|---|---|---|---|---|"]
        lines += [row.line(step) for step, rows in steps.items() for row in rows]
        self.page.write_text("\n".join(lines) + "\n", encoding="utf-8")
