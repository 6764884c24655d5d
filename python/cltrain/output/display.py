"""What a run shows in the terminal."""

import os
import shlex
import statistics
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from cltrain.output.estimates import estimate
from cltrain.output.results import DECOMPOSITION

BOX = box.SIMPLE_HEAD
# A matrix of more tasks is left to the report.
_MOST_COLUMNS = 50


def console(*, stderr: bool = False) -> Console:
    """A console without markup, so that a class name or a path stays text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=is_follower())


def is_follower() -> bool:
    """Whether this is a later rank under torchrun. Only the first rank prints."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"


def progress_bar(*, shown: bool) -> Progress:
    """A progress display on standard error."""
    output = console(stderr=True)
    output.quiet = not shown
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=output,
        transient=True,
        disable=not (shown and output.is_terminal),
    )


def accuracy_titles(scenario: str) -> dict[str, str]:
    """The accuracies to show. If each task has all classes, Class-IL and Task-IL are equal."""
    if scenario == "classes":
        return {"class_il": "Class-IL", "task_il": "Task-IL"}
    return {"class_il": "Domain-IL"}


def show_results(results: dict[str, Any], folder: Path) -> None:
    """Prints a run's accuracy matrices and its summary."""
    output = console()
    if results["accuracy"]["class_il"]:
        titles = accuracy_titles(results["config"]["scenario"])
        is_legible = len(results["accuracy"]["class_il"]) <= _MOST_COLUMNS
        for key, title in titles.items() if is_legible else ():
            output.print(f"\n{title} accuracy (%) on each task's {results['scored_on']} samples")
            matrix = _matrix(results["accuracy"][key])
            # A wide table wraps in the terminal, where rich would cut its figures short.
            width, output.width = output.width, 10 * len(matrix.columns) + 10
            output.print(matrix)
            output.width = width
        summary = results["summary"]
        forgetting = (
            "undefined" if summary["forgetting"] is None else f"{summary['forgetting']:.2f}"
        )
        output.print(
            "".join(f"{title} {summary[key]:.2f}   " for key, title in titles.items())
            + f"forgetting {forgetting}   training {results['train_seconds']:.1f} s"
        )
        if abs(summary.get("accuracy", summary["class_il"]) - summary["class_il"]) >= 0.005:
            output.print(
                f"These are means over tasks, which differ in size. {summary['accuracy']:.2f}% of "
                f"all {results['scored_on']} samples were classified correctly."
            )
    if results.get("analysis", {}).get("expected_forgetting") is not None:
        parts = {key: results["analysis"][key] for key in DECOMPOSITION}
        shown = {
            key: "undefined" if value is None else f"{value:.3f}" for key, value in parts.items()
        }
        output.print("   ".join(f"{title} {shown[key]}" for key, title in DECOMPOSITION.items()))
    if results["backends"]:
        output.print(
            "Backends: " + ", ".join(f"{op} on {b}" for op, b in results["backends"].items())
        )
    for line in results.get("kernel_failures", []):
        output.print(f"Replaced: {line}")
    for part, kinds in results["curvature"].items():
        if fallbacks := sum(kind.startswith("diagonal:") for kind in kinds.values()):
            output.print(
                f"Curvature ({part}): {fallbacks} of {len(kinds)} tensors fell back to the "
                "diagonal. The results list them, with the reasons."
            )
    output.print(f"Wrote {folder / 'results.json'}", soft_wrap=True)


def show_sweep(outcomes: dict[str, list[dict[str, Any]]], folder: Path) -> None:
    """Prints a row for each setting of a sweep, with the mean and spread over its seeds."""
    first = next(iter(outcomes.values()))[0]
    titles = accuracy_titles(first["config"]["scenario"])
    table = Table(Column("setting", overflow="fold"), "seeds", *titles.values(), box=BOX)
    for name, runs in outcomes.items():
        finished = [run for run in runs if run["status"] == "finished"]
        diverged = f", {len(runs) - len(finished)} diverged" if len(finished) < len(runs) else ""
        finals = (
            [statistics.fmean(run["accuracy"][key][-1]) for run in finished] for key in titles
        )
        cells = (str(estimate(values)) for values in finals)
        table.add_row(name or first["config"]["method"], f"{len(runs)}{diverged}", *cells)
    output = console()
    output.print(table)
    output.print(f"To compare them: clkernels report {shlex.quote(str(folder))}", soft_wrap=True)


def _matrix(rows: list[list[float]]) -> Table:
    table = Table("after task", box=BOX, pad_edge=False, collapse_padding=True)
    for heading in [*range(1, len(rows) + 1), "mean"]:
        table.add_column(str(heading), justify="right")
    for number, row in enumerate(rows, 1):
        cells = [f"{value:.1f}" for value in row] + [""] * (len(rows) - len(row))
        table.add_row(str(number), *cells, f"{sum(row) / len(row):.1f}")
    return table
