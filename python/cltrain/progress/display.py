"""What a run shows in the terminal."""

import os
import shlex
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from cltrain.store.results import DECOMPOSITION, STABILITY, estimate

BOX = box.SIMPLE_HEAD
_FURTHER = {
    "auc": "Area under the curve of accuracy at any time",
    **STABILITY,
    "prequential_accuracy": "Prequential accuracy",
    "base_accuracy": "Base classes",
    "new_accuracy": "New classes",
    "harmonic_mean": "Their harmonic mean",
}
# A matrix of more tasks is left to the report.
_MOST_COLUMNS = 50


def console(*, stderr: bool = False) -> Console:
    """A console without markup, so that a class name or a path stays text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=is_follower())


def is_follower() -> bool:
    """Whether this is a later rank under torchrun. Only the first rank prints."""
    return is_under_torchrun() and os.environ.get("RANK", "0") != "0"


def is_under_torchrun() -> bool:
    """Whether this process is one of the ranks that torchrun has started."""
    return "TORCHELASTIC_RUN_ID" in os.environ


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


class TaskProgress:
    """A bar for the task that trains, and a line for each task that has been scored."""

    def __init__(self, *, shown: bool) -> None:
        self.bar = progress_bar(shown=shown)

    def __enter__(self) -> "TaskProgress":
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.stop()

    def begin(self, title: str) -> None:
        self.title, self.row = title, self.bar.add_task(title, total=None)

    def advance(self, done: int, total: int, loss: float) -> None:
        description = f"{self.title}  loss {loss:.3f}"
        self.bar.update(self.row, completed=done, total=total, description=description)

    def end(self, accuracies: dict[str, float | None], scenario: str) -> None:
        self.bar.remove_task(self.row)
        if None not in accuracies.values():
            titles = accuracy_titles(scenario).items()
            figures = ", ".join(f"{title} {accuracies[key]:.1f}" for key, title in titles)
            self.say(f"{self.title}: {figures}")

    def say(self, line: str) -> None:
        self.bar.console.print(line, soft_wrap=True)


def accuracy_titles(scenario: str) -> dict[str, str]:
    """The accuracies to show. If each task has all classes, Class-IL and Task-IL are equal.

    In a blurry stream, Task-IL is undefined.
    """
    if scenario == "classes":
        return {"class_il": "Class-IL", "task_il": "Task-IL"}
    return {"class_il": "Class-IL" if "blurry" in scenario else "Domain-IL"}


def show_results(results: dict[str, Any], folder: Path) -> None:
    """Prints a run's accuracy matrices and its summary."""
    output = console()
    titles, summary = accuracy_titles(results["config"]["scenario"]), results["summary"]
    if any(rows := results["accuracy"]["class_il"]) and len(rows) <= _MOST_COLUMNS:
        for key, title in titles.items():
            heading = f"{title} accuracy (%) on each task's {results['scored_on']} samples"
            _show_matrix(heading, results["accuracy"][key])
    if summary["class_il"] is not None:
        forgetting = estimate([summary["forgetting"]])
        output.print(
            "".join(f"{title} {summary[key]:.2f}   " for key, title in titles.items())
            + f"forgetting {forgetting}   training {results['train_seconds']:.1f} s"
        )
        if summary.get("top5_accuracy") is not None and len(results["class_names"]) > 5:
            output.print(f"Top-5: {summary['top5_accuracy']:.2f}")
        for key, title in _FURTHER.items():
            if summary.get(key) is not None:
                output.print(f"{title}: {summary[key]:.2f}")
        if abs(summary["accuracy"] - summary["class_il"]) >= 0.005:
            output.print(
                f"These are means over tasks, which differ in size. {summary['accuracy']:.2f}% of "
                f"all {results['scored_on']} samples were classified correctly."
            )
    tasks = enumerate(results.get("zero_shot", ()), 1)
    if costs := [f"task {n} {own['cost']:z.1f}" for n, own in tasks if own["after"] is not None]:
        output.print(f"Points of zero-shot accuracy lost on later classes: {', '.join(costs)}")
    if results.get("analysis", {}).get("expected_forgetting") is not None:
        shown = {key: estimate([results["analysis"][key]], 3) for key in DECOMPOSITION}
        output.print("   ".join(f"{title} {shown[key]}" for key, title in DECOMPOSITION.items()))
    if results["backends"]:
        output.print(
            "Backends: " + ", ".join(f"{op} on {b}" for op, b in results["backends"].items())
        )
    for line in results["kernel_failures"]:
        output.print(f"Replaced: {line}")
    for part, kinds in results["curvature"].items():
        if fallbacks := sum(kind.startswith("diagonal:") for kind in kinds.values()):
            output.print(
                f"Curvature ({part}): {fallbacks} of {len(kinds)} tensors fell back to the "
                "diagonal. The results list them, with the reasons."
            )
    output.print(f"Wrote {folder / 'results.json'}", soft_wrap=True)


def show_sweep(
    settings: dict[str, list[tuple[str, dict[str, float] | None]]], scenario: str, folder: Path
) -> None:
    """Prints a row for each setting of a sweep, from the status and the summary of its runs."""
    titles = accuracy_titles(scenario)
    table = Table(Column("setting", overflow="fold"), "runs", *titles.values(), box=BOX)
    for name, runs in settings.items():
        statuses = [status for status, _ in runs]
        lost = (f", {statuses.count(s)} {s}" for s in ("diverged", "failed") if s in statuses)
        finals = ([figures[key] for _, figures in runs if figures] for key in titles)
        table.add_row(name, f"{len(runs)}{''.join(lost)}", *(str(estimate(f)) for f in finals))
    output = console()
    output.print(table)
    output.print(f"To compare them: clkernels report {shlex.quote(str(folder))}", soft_wrap=True)


def _show_matrix(heading: str, rows: list[list[float] | None]) -> None:
    table = Table("after task", box=BOX, pad_edge=False, collapse_padding=True)
    for column in [*range(1, len(rows) + 1), "mean"]:
        table.add_column(str(column), justify="right")
    for row in filter(None, rows):
        cells = [f"{value:.1f}" for value in row] + [""] * (len(rows) - len(row))
        table.add_row(str(len(row)), *cells, f"{sum(row) / len(row):.1f}")
    output = console()
    output.print(f"\n{heading}")
    # A wide table wraps in the terminal, where rich would cut its figures short.
    output.width = 10 * len(table.columns) + 10
    output.print(table)
