"""`results.json`: its contents, and writing it without losing an earlier one."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from cltrain.errors import InputError

FORMAT = 1


def summarize(accuracy: dict[str, list[list[float]]]) -> dict[str, float | None]:
    """Means over tasks after the last one. What is undefined is None."""
    summary = {key: statistics.fmean(rows[-1]) if rows else None for key, rows in accuracy.items()}
    return summary | {"forgetting": forgetting(accuracy["class_il"])}


def forgetting(rows: list[list[float]]) -> float | None:
    """Each earlier task's best accuracy before the last row, minus its last; averaged."""
    if len(rows) < 2:
        return None
    return statistics.fmean(
        max(row[task] for row in rows[task:-1]) - rows[-1][task] for task in range(len(rows) - 1)
    )


def claim(folder: Path, *, overwrite: bool) -> None:
    """Fails before training, not after it, if the results could not be written."""
    if (folder / "results.json").exists() and not overwrite:
        raise InputError(f"{folder} already holds results: choose another --out, or --overwrite")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def write(results: dict[str, Any], folder: Path) -> None:
    partial = folder / "results.json.partial"
    partial.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(folder / "results.json")
