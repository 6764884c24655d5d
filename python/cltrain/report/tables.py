"""The report's tables, and their CSV, Markdown and LaTeX forms, in which names are escaped."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cltrain.progress.display import accuracy_titles
from cltrain.report import bounds, classes, loop_scores
from cltrain.report.comparing import Comparison, Group
from cltrain.report.costs import COSTS
from cltrain.store import results
from cltrain.store.results import DECOMPOSITION, METRICS, STABILITY, Estimate, estimate

_OF_TUNING = "lr", "backbone_lr", "weight_decay", "momentum"
_OF_SAMPLES = {"accuracy": "Right answers", "average_incremental_accuracy": "Average incremental"}
_OF_FEW_SHOTS = {"base_accuracy": "Base", "new_accuracy": "New", "harmonic_mean": "Harmonic mean"}
_WHERE_MEASURED = {"top5_accuracy": "Top-5", "prequential_accuracy": "Prequential"}
_TRAINING = "Training (s)"
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's \\, these two would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "−": "$-$",
}


def markdown(text: str) -> str:
    """Text for a Markdown cell."""
    return re.sub(r"[\\`*_\[\]<>|&~$!]", r"\\\g<0>", " ".join(text.split()))


def latex(text: str) -> str:
    """Text for a LaTeX cell."""
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def latex_number(text: str) -> str:
    """An estimate for a LaTeX cell, with a true minus sign."""
    return latex(text.replace("-", "−"))


def paired(group: Group, baseline: Group, key: str, digits: int = 2) -> Estimate:
    """The mean difference on the seeds and orders that both have, with Student's 95% interval."""
    seeds = sorted(group.by_seed.keys() & baseline.by_seed.keys())
    value = loop_scores.figure if loop_scores.is_of_a_loop(group.outcomes[0]) else final
    pairs = (
        [value(side.by_seed[seed].results, key) for side in (group, baseline)] for seed in seeds
    )
    mean, spread, *_ = estimate(
        None if ours is None or theirs is None else ours - theirs for ours, theirs in pairs
    )
    if spread is not None:
        from scipy.special import stdtrit  # The inverse of Student's distribution function.

        spread *= float(stdtrit(len(seeds) - 1, 0.975)) / len(seeds) ** 0.5
    return Estimate(mean, spread, digits, interval=True)


def final(outcome: dict[str, Any], key: str) -> float:
    """A run's mean accuracy over all tasks after the last one. `key` is class_il or task_il."""
    return statistics.fmean(outcome["accuracy"][key][-1])


def titles(groups: Sequence[Group]) -> dict[str, str]:
    """The title of each kind of accuracy that the runs' scenario has, by its key."""
    return accuracy_titles(groups[0].outcomes[0]["config"].get("scenario", "classes"))


def analyses(group: Group) -> list[dict[str, Any]]:
    """The forgetting analysis of each seed that has one."""
    return [outcome["analysis"] for outcome in group.outcomes if "analysis" in outcome]


@dataclass(frozen=True)
class Table:
    """One table of the report, with its note and the stem of its files' names."""

    stem: str
    note: str
    head: list[str]
    rows: list[list[str | Estimate]]

    def files(self) -> dict[str, bytes]:
        """The contents of its CSV, Markdown and LaTeX files, by name."""
        # Without the byte order mark, a spreadsheet misreads names that are not ASCII.
        forms = {"csv": "\ufeff" + self._csv(), "md": self._markdown(), "tex": self._latex()}
        return {
            f"{self.stem}.{suffix}": text.encode(errors="replace") for suffix, text in forms.items()
        }

    def beyond(self, shown: Collection[str]) -> "Table | None":
        """The table without the figures of these titles, or None if it has no others."""
        hidden = {*shown, _TRAINING} if COSTS["time"].title in shown else shown
        kept = [place for place, title in enumerate(self.head) if title not in hidden]
        head = [self.head[place] for place in kept]
        rows = [[row[place] for place in kept] for row in self.rows]
        return None if set(head) <= {"Setting", "Seeds"} else replace(self, head=head, rows=rows)

    def _csv(self) -> str:
        """The table as CSV, where each estimate becomes two columns of plain numbers."""
        columns: list[list[Any]] = []
        for title, *cells in zip(self.head, *self.rows, strict=True):
            if not (estimates := [cell for cell in cells if isinstance(cell, Estimate)]):
                columns.append(
                    [title, *(re.sub(r"^(?=\s*[-=+@]|[\t\r])", "'", str(c)) for c in cells)]
                )
                continue
            spread = "95% half-width" if estimates[0].interval else "sd"
            for name, part in ((title, "mean"), (f"{title} {spread}", "spread")):
                columns.append([name, *(getattr(cell, part, None) for cell in cells)])
        csv.writer(text := io.StringIO()).writerows(zip(*columns, strict=True))
        return text.getvalue()

    def _lines(
        self, escape: Callable[[str], str], numbers: Callable[[str], str]
    ) -> list[list[str]]:
        rows: list[Sequence[str | Estimate]] = [self.head, *self.rows]
        return [
            [numbers(str(c)) if isinstance(c, Estimate) else escape(c) for c in row] for row in rows
        ]

    def _markdown(self) -> str:
        head, *rows = self._lines(markdown, str)
        return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])

    def _latex(self) -> str:
        lines = self._lines(latex, latex_number)
        head, *rows = (" & ".join(row) + r" \\" for row in lines)
        sides = "".join("r" if isinstance(cell, Estimate) else "l" for cell in self.rows[-1])
        body = [r"\hline", head, r"\hline", *rows, r"\hline"]
        return "\n".join([rf"\begin{{tabular}}{{{sides}}}", *body, r"\end{tabular}", ""])


def build(groups: Sequence[Group], constants: bounds.Constants | None = None) -> dict[str, Table]:
    """Makes all tables of the report, and returns them by stem."""
    if loop_scores.is_of_a_loop(groups[0].outcomes[0]):
        tables = _of_loops(groups)
    else:
        tables = _of_accuracies(groups, constants)
    return {table.stem: table for table in (*tables, *_what_was_run(groups))}


def _of_loops(groups: Sequence[Group]) -> list[Table]:
    outcomes = [outcome for group in groups for outcome in group.outcomes]
    names, tasks = loop_scores.metrics_of(outcomes), len(outcomes[0]["tasks"])
    digits = {name: loop_scores.digits(outcomes, name) for name in names}
    keys, compared = loop_scores.titles(outcomes), names if groups[1:] else []
    rows: list[list[str | Estimate]] = [
        [
            group.name,
            str(len(group.by_seed)),
            *(loop_scores.summary(group.outcomes, key) for key in keys),
            *(
                "baseline"
                if group is groups[0]
                else paired(group, groups[0], f"final {name}", digits[name])
                for name in compared
            ),
        ]
        for group in groups
    ]
    head = ["Setting", "Seeds", *keys.values(), *(f"Δ {name}" for name in compared)]
    note = f"{loop_scores.NOTE} Δ is the paired difference, with Student's 95% interval."
    tables = [Table("methods", note, head, rows)]
    for number, name in enumerate(names, 1):
        rows = []
        for group in groups:
            matrices = [loop_scores.matrix(outcome, name) for outcome in group.outcomes]
            for after, by_seed in enumerate(zip(*matrices, strict=True), 1):
                cells = [estimate(cell, digits[name]) for cell in zip(*by_seed, strict=True)]
                rows.append([group.name, str(after), *cells, *[""] * (tasks - after)])
        head = ["Setting", "After task", *(f"Task {task}" for task in range(1, tasks + 1))]
        tables.append(Table(f"matrix-{number}", f"{name} on each task after each.", head, rows))
    return tables


def _of_accuracies(groups: Sequence[Group], constants: bounds.Constants | None) -> list[Table]:
    tables = [_side_by_side(groups), *(_metrics(groups, *item) for item in titles(groups).items())]
    tables.append(_costs(groups))
    if any(run.get("stability") for group in groups for run in group.outcomes):
        tables.append(_stability(groups))
    if analysed := [group for group in groups if analyses(group)]:
        tables.append(_decomposition(analysed))
        if (table := _bounds(analysed, constants or bounds.Constants())).rows:
            tables.append(table)
    if counted := [group for group in groups if classes.counted(group)]:
        tables.append(_by_class(counted))
    if named := [group for group in groups if all("zero_shot" in run for run in group.outcomes)]:
        tables.append(_zero_shot(named))
    return [*tables, _tasks(groups)]


def _zero_shot(groups: Sequence[Group]) -> Table:
    keys = "before", "after", "cost"
    rows: list[list[str | Estimate]] = [
        [group.name, str(task), *(estimate(own[key] for own in by_seed) for key in keys)]
        for group in groups
        for task, by_seed in enumerate(
            zip(*(r["zero_shot"] for r in group.outcomes), strict=False), 1
        )
    ]
    note = (
        "Zero-shot accuracy (%) on the classes that come after each task, among all classes. A "
        "task that leaves the image tower as it is costs 0. The last task has no later classes."
    )
    return Table("zero-shot", note, ["Setting", "Task", *map(str.capitalize, keys)], rows)


def _what_was_run(groups: Sequence[Group]) -> list[Table]:
    first, *others = (group.options for group in groups)
    shared = [
        key for key in first if all(key in other and other[key] == first[key] for other in others)
    ]
    rows: list[Any] = [[key, str(first[key])] for key in shared] or [["", ""]]
    options = Table("options", "", ["Option", "Value"], rows)
    rows = [[g.name, str(seed), str(run.file)] for g in groups for seed, run in g.by_seed.items()]
    return [options, Table("runs", "", ["Setting", "Seed", "File"], rows)]


def _tasks(groups: Sequence[Group]) -> Table:
    orders = {r.order: run.results["classes"] for g in groups for r, run in g.by_seed.items()}
    head = [f"Classes, order {order or 'of the data'}" for order in orders]
    rows: list[Any] = [
        [str(task), *map(", ".join, by_order)]
        for task, by_order in enumerate(zip(*orders.values(), strict=True), 1)
    ]
    return Table("tasks", "", ["Task", *(head if head[1:] else ["Classes"])], rows)


def _side_by_side(groups: Sequence[Group]) -> Table:
    keys, baseline = titles(groups), groups[0]
    compared = keys if groups[1:] else {}
    unequal = any(len(set(run["test_samples"] or ())) > 1 for g in groups for run in g.outcomes)
    of_samples = dict(_OF_SAMPLES) if unequal else {}
    if any(run.get("anytime") for group in groups for run in group.outcomes):
        of_samples["auc"] = "Area under the curve"
    if any(group.outcomes[0]["config"]["shots"] for group in groups):
        of_samples |= _OF_FEW_SHOTS
    for key, title in _WHERE_MEASURED.items():
        if any(_of_samples(run, key) is not None for group in groups for run in group.outcomes):
            of_samples[key] = title
    if len(baseline.outcomes[0]["class_names"] or ()) <= 5:
        of_samples.pop("top5_accuracy", None)
    rows: list[list[str | Estimate]] = [
        [
            group.name,
            str(len(group.by_seed)),
            *(estimate(final(outcome, key) for outcome in group.outcomes) for key in keys),
            *(
                "baseline" if group is baseline else paired(group, baseline, key)
                for key in compared
            ),
            *(estimate(_of_samples(run, key) for run in group.outcomes) for key in of_samples),
            estimate((outcome["train_seconds"] for outcome in group.outcomes), 1),
        ]
        for group in groups
    ]
    note = "Accuracy (%) after the last task: the mean ± the standard deviation over runs."
    if compared:
        note += (
            " Δ is the difference from the baseline on the same seeds and class orders, with "
            "Student's 95% interval."
        )
    if unequal:
        note += (
            f" The tasks differ in size, and {' and '.join(keys.values())} are means over tasks. "
            "Right answers is the share of all scored samples, and average incremental is the mean "
            "of that share after each task."
        )
    if "prequential_accuracy" in of_samples:
        note += " Prequential is the accuracy on each incoming batch before it was learned."
    differences = (f"Δ {title}" for title in compared.values())
    head = ["Setting", "Seeds", *keys.values(), *differences, *of_samples.values(), _TRAINING]
    return Table("methods", note, head, rows)


def _of_samples(outcome: dict[str, Any], key: str) -> float | None:
    return (results.summarize(outcome) | results.base_and_new(outcome)).get(key)


def _costs(groups: Sequence[Group]) -> Table:
    rows: list[list[str | Estimate]] = [
        [group.name, *(cost.of(group.outcomes) for cost in COSTS.values())] for group in groups
    ]
    note = (
        "Compute counts the products, convolutions and attention of training, without scoring. "
        "Peak memory is that of the whole process, or on a GPU that of its tensors."
    )
    return Table("costs", note, ["Setting", *(cost.title for cost in COSTS.values())], rows)


def _stability(groups: Sequence[Group]) -> Table:
    rows: list[list[str | Estimate]] = [
        [
            group.name,
            str(group.options["eval_every"] or ""),
            *(estimate(_of_samples(run, key) for run in group.outcomes) for key in STABILITY),
        ]
        for group in groups
    ]
    note = (
        "Minimum accuracy is the mean over the earlier tasks of each one's lowest accuracy since "
        "its training ended. The worst case also counts the last task's final accuracy. The gap is "
        "how far the earlier tasks end above their minima. A longer period misses more of the dips."
    )
    return Table("stability", note, ["Setting", "Period (samples)", *STABILITY.values()], rows)


def _by_class(groups: Sequence[Group]) -> Table:
    names = classes.counted(groups[0])[0]["class_names"]
    # A run that has gone on without its earlier data may know other classes than the rest.
    groups = [group for group in groups if classes.counted(group, names)]
    columns = [
        zip(*map(classes.accuracies, classes.counted(group, names)), strict=True)
        for group in groups
    ]
    rows: list[list[str | Estimate]] = [
        [name, *map(estimate, by_group)] for name, *by_group in zip(names, *columns, strict=True)
    ]
    note = "The share (%) of each class's samples that is classified correctly after the last task."
    return Table("classes", note, ["Class", *(group.name for group in groups)], rows)


def _metrics(groups: Sequence[Group], key: str, title: str) -> Table:
    rows: list[list[str | Estimate]] = []
    for group in groups:
        by_seed = [outcome["metrics"][key] for outcome in group.outcomes]
        rows.append(
            [group.name, *(estimate(metrics[name] for metrics in by_seed) for name in METRICS)]
        )
    note = (
        "Forgetting is a task's best earlier accuracy minus its last. From peak also counts the "
        "last in the best, from first starts where the task was just learned, and stepwise is the "
        "mean drop from one task to the next."
    )
    return Table(f"metrics-{title.lower()}", note, ["Setting", *METRICS.values()], rows)


def _decomposition(groups: Sequence[Group]) -> Table:
    rows: list[list[str | Estimate]] = [
        [
            group.name,
            *(
                estimate((analysis[key] for analysis in analyses(group)), 3)
                for key in DECOMPOSITION
            ),
            *(
                estimate((analysis["absolute"][key] for analysis in analyses(group)), 3)
                for key in ("igg", "cgg")
            ),
        ]
        for group in groups
    ]
    note = (
        "In units of the loss, averaged over all tasks but the last. IGG is the training loss "
        "minus the test loss just after a task, and CGG the test loss minus the training loss at "
        "the end. With the rise of the training loss, they add up to the rise of the test loss."
    )
    head = ["Setting", *DECOMPOSITION.values(), "Absolute IGG", "Absolute CGG"]
    return Table("decomposition", note, head, rows)


def _bounds(groups: Sequence[Group], constants: bounds.Constants) -> Table:
    rows: list[list[str | Estimate]] = [
        [group.name, *(estimate([bound], 4) for bound in pair)]
        for group in groups
        if (pair := bounds.of_run(group.outcomes[0], constants))
    ]
    note = (
        f"Bounds on the expected gaps of plain SGD on a loss that need not be convex, if it is "
        f"{constants.lipschitz:g}-Lipschitz, {constants.smoothness:g}-smooth and at most "
        f"{constants.loss_bound:g}. A network's constants are not known, so compare the settings "
        "with each other, or give --lipschitz, --smoothness and --loss-bound."
    )
    return Table("bounds", note, ["Setting", "Bound on IGG", "Bound on CGG"], rows)


def tuning(comparisons: Sequence[Comparison]) -> Table | None:
    """A row for each candidate of each tuned setting, or None if no setting was tuned."""
    runs = (run for part in comparisons for g in part.groups for run in g.by_seed.values())
    rows: list[list[str | Estimate]] = []
    for choice in dict.fromkeys(run.note.choice for run in runs if run.note.choice):
        seeds = ", ".join(map(str, choice.seeds))
        how = f"{choice.metric} on {100 * choice.validation:g}% held out, seeds {seeds}"
        scores = dict(zip(choice.candidates, choice.scores, strict=True))
        verdicts = dict.fromkeys(choice.diverged, "diverged") | {choice.chosen: "chosen"}
        for name in (*choice.candidates, *choice.diverged):
            verdict = verdicts.get(name, "")
            rows.append([choice.setting, name, how, verdict, Estimate(scores.get(name), None)])
    note = (
        "Each candidate was scored on held-out training samples. Only the chosen one was then "
        "trained on all of them, with other seeds, and scored on the test set."
    )
    head = ["Setting", "Candidate", "Scored by", "Outcome", "Validation score"]
    return Table("tuning", note, head, rows) if rows else None


def tuning_caution(comparisons: Sequence[Comparison]) -> str | None:
    """A caution, if test scores stand side by side that differ only in a hyperparameter."""
    found: dict[str, None] = {}
    for part in comparisons:
        alike: dict[str, list[str]] = {}
        for group in (g for g in part.groups if g.outcomes[0]["scored_on"] == "test"):
            options = dict(group.options)
            tunable = {
                key: options.pop(key)
                for key, value in list(options.items())
                if key in _OF_TUNING or ("." in key and isinstance(value, float))
            }
            values = alike.setdefault(repr(sorted(options.items())), [])
            values.append(repr(sorted(tunable.items())))
            if len(set(values)) > 1:
                found[options["method"]] = None
    if not found:
        return None
    return (
        f"Several hyperparameters of {', '.join(found)} were scored on the test set, so the best "
        "of those scores is too high. To choose among them, give the sweep file a tune grid."
    )
