"""The table as papers print it: methods as rows; data sets, protocols and buffers as columns."""

import itertools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cltrain.errors import InputError
from cltrain.options.run import Config
from cltrain.options.sweep_file import Layout
from cltrain.progress.display import accuracy_titles
from cltrain.report import loop_scores, tables
from cltrain.report.comparing import Comparison, Group, shown
from cltrain.report.costs import COSTS
from cltrain.store import results
from cltrain.store.results import Estimate, estimate

# These change the problem and not the method, so each of their values gets a column.
_OF_PROTOCOL = "shots", "imbalance", "imbalance_order", "disjoint", "blur", "train_per_class"
_BUFFERS = "buffer_size", "buffer_per_class"
_ALWAYS_NAMED = "add", "refresh"
_UPPER_BOUND = "joint"
_TITLES = {
    "task-il": "Task-IL",
    "accuracy": "Right answers",
    "average-incremental": "Average incremental",
    "auc": "Area under the curve",
    "forgetting": "Forgetting",
    "top-5": "Top-5",
    "prequential": "Prequential",
    "worst-case": "Worst-case accuracy",
    "stability-gap": "Stability gap",
} | {metric: cost.title for metric, cost in COSTS.items()}
_LOWER_IS_BETTER = "forgetting", "stability-gap", *COSTS
_MOST_SECONDS = 120
_DOCUMENT = r"""\documentclass{article}
\begin{document}
\setbox0=\hbox{\input{table}}
\pdfpagewidth=\dimexpr\wd0+20pt\relax
\pdfpageheight=\dimexpr\ht0+\dp0+20pt\relax
\hoffset=\dimexpr10pt-1in\relax
\voffset=\hoffset
\shipout\box0
\end{document}
"""


class Cell(NamedTuple):
    """A figure of the table, which is None where a method has no runs in a column."""

    figure: Estimate | None
    is_best: bool = False

    def __str__(self) -> str:
        return "" if self.figure is None else str(self.figure)


@dataclass(frozen=True)
class PaperTable:
    """The table, with two rows of headings: each column's name, and the figures under it."""

    note: str
    columns: list[tuple[str, list[str]]]
    rows: list[tuple[str, list[Cell]]]
    figures: frozenset[str]
    """The titles of the figures that it has, before any renaming."""
    stem: str = "table"

    def files(self) -> dict[str, bytes]:
        """The contents of its CSV, Markdown and LaTeX files, by name."""
        head = ["Method", *(f"{name}: {t}" for name, titles in self.columns for t in titles)]
        rows: list[Any] = [[name, *(c.figure or "" for c in cells)] for name, cells in self.rows]
        files = tables.Table(self.stem, self.note, head, rows).files()
        lines = [list(map(tables.markdown, head)), ["---"] * len(head)]
        lines += self._lines(tables.markdown, str, "**{}**")
        markdown = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        forms = {f"{self.stem}.md": markdown, f"{self.stem}.tex": self.latex()}
        return files | {name: text.encode(errors="replace") for name, text in forms.items()}

    def latex(self) -> str:
        """A `tabular` that needs no package."""
        titles = [title for _, titles in self.columns for title in titles]
        spans = (
            rf"\multicolumn{{{len(titles)}}}{{c}}{{{tables.latex(name)}}}"
            for name, titles in self.columns
        )
        lines = [["", *spans], ["Method", *map(tables.latex, titles)]]
        lines += self._lines(tables.latex, tables.latex_number, r"\textbf{{{}}}")
        first, second, *rows = (" & ".join(line) + r" \\" for line in lines)
        body = [r"\hline", first, second, r"\hline", *rows, r"\hline"]
        return "\n".join([rf"\begin{{tabular}}{{l{'r' * len(titles)}}}", *body, "\\end{tabular}\n"])

    def _lines(
        self, escape: Callable[[str], str], number: Callable[[str], str], bold: str
    ) -> list[list[str]]:
        return [
            [escape(name), *((bold if c.is_best else "{}").format(number(str(c))) for c in cells)]
            for name, cells in self.rows
        ]


class _Column(NamedTuple):
    name: str
    groups: list[Group]


def build(
    comparisons: Sequence[Comparison], layout: Layout, names: Mapping[str, str]
) -> PaperTable:
    """Arranges all settings in one table. `names` renames rows, columns and their parts."""
    columns = _columns(comparisons, layout)
    by_row = _rows(columns)
    headings: list[tuple[str, list[str]]] = []
    cells: dict[str, list[Cell]] = {row: [] for row in by_row}
    figures: set[str] = set()
    for number, column in enumerate(columns):
        titles = _metrics([run for group in column.groups for run in group.outcomes], layout)
        figures |= set(titles.values())
        headings.append((renamed(column.name, names), [names.get(t, t) for t in titles.values()]))
        for metric in titles:
            groups = [groups.get(number) for groups in by_row.values()]
            for row, cell in zip(by_row, _cells(groups, metric), strict=True):
                cells[row].append(cell)
    rows = [(renamed(row, names), found) for row, found in cells.items()]
    return PaperTable(_note(columns), headings, rows, frozenset(figures))


def _varying(settings: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> list[str]:
    """The keys that have several values among the settings that have them."""
    return [key for key in keys if len({repr(s[key]) for s in settings if key in s}) > 1]


def _columns(comparisons: Sequence[Comparison], layout: Layout) -> list[_Column]:
    settings = [[group.options for group in part.groups] for part in comparisons]
    # An option such as `dataset` is in no setting, and may be named although it adds nothing.
    known = {key for part in settings for s in part for key in s} | vars(Config()).keys()
    asked = layout.columns_among(known)
    if not layout.columns:
        families = (
            [s for s in part if s["method"] == method]
            for part in settings
            for method in {s["method"] for s in part}
        )
        asked = sorted({key for family in families for key in _varying(family, _BUFFERS)})
    columns: list[_Column] = []
    for part, options in zip(comparisons, settings, strict=True):
        keys = dict.fromkeys([*_varying(options, _OF_PROTOCOL), *asked])
        found: dict[str, list[Group]] = {}
        for group in sorted(part.groups, key=lambda group: group.position):
            given = group.options
            values = (f"{key} {shown(given[key])}" for key in keys if key in given)
            found.setdefault(", ".join([part.name, *values]), []).append(group)
        columns += itertools.starmap(_Column, found.items())
    return columns


def _rows(columns: Sequence[_Column]) -> dict[str, dict[int, Group]]:
    """Each row's setting in each column, by the column's number.

    A row is named by its method, and by the options that set it apart within some column. So a
    learning rate that differs only between the columns makes no new row.
    """
    keys: dict[str, dict[str, None]] = {}
    for column in columns:
        settings = [group.options for group in column.groups]
        for method in {s["method"] for s in settings}:
            family = [s for s in settings if s["method"] == method]
            tuned = {
                key
                for group, options in zip(column.groups, settings, strict=True)
                for key in (group.choice.options if group.choice else ())
                if options["method"] == method
            }
            known = dict.fromkeys(k for s in family for k in s if k not in tuned)
            keys.setdefault(method, dict.fromkeys(_ALWAYS_NAMED))
            keys[method] |= dict.fromkeys(_varying(family, known))
    rows: dict[str, dict[int, Group]] = {}
    for number, column in enumerate(columns):
        labels = [_label(group.options, keys) for group in column.groups]
        for label, group in zip(labels, column.groups, strict=True):
            # Settings that the options cannot tell apart have their folders in their full names.
            rows.setdefault(group.name if labels.count(label) > 1 else label, {})[number] = group
    return rows


def _label(options: Mapping[str, Any], keys: Mapping[str, Iterable[str]]) -> str:
    values = ((key, shown(options.get(key))) for key in keys[options["method"]])
    parts = (f"{key} {value}" for key, value in values if value.lower() != "none")
    return ", ".join([options["method"], *parts])


def renamed(label: str, names: Mapping[str, str]) -> str:
    """The user's name for the whole label, or else for each part. An empty name drops a part."""
    known = {_squeezed(old): new for old, new in names.items()}
    parts = [label] if _squeezed(label) in known else label.split(", ")
    return ", ".join(filter(None, (known.get(_squeezed(part), part) for part in parts)))


def _squeezed(name: str) -> str:
    return re.sub(r"[\s=_-]+", " ", name.lower()).strip()


def _metrics(outcomes: list[dict[str, Any]], layout: Layout) -> dict[str, str]:
    """The title of each figure that a column shows."""
    if loop_scores.is_of_a_loop(outcome := outcomes[0]):
        return loop_scores.titles(outcomes)
    kinds = accuracy_titles(outcome["config"]["scenario"])
    titles = _TITLES | {"class-il": kinds["class_il"]}
    usual = [*(kind.replace("_", "-") for kind in kinds), "time", "memory"]
    return {metric: titles[metric] for metric in layout.metrics or usual}


def _cells(groups: Sequence[Group | None], metric: str) -> list[Cell]:
    """One figure of one column. Rows whose printed means are equal are all the best."""
    figures: list[Estimate | None] = []
    rivals: dict[int, float] = {}
    is_cost = metric in _LOWER_IS_BETTER
    for row, group in enumerate(groups):
        if group is None:
            figures.append(None)
            continue
        if loop_scores.is_of_a_loop(group.outcomes[0]):
            figure = loop_scores.summary(group.outcomes, metric)
            is_cost = loop_scores.is_cost(metric)
        elif metric in COSTS:
            figure = COSTS[metric].of(group.outcomes)
        else:
            key = results.SUMMARY_KEYS[metric]
            figure = estimate(results.summarize(outcome).get(key) for outcome in group.outcomes)
        figures.append(figure)
        if figure.mean is not None and group.options["method"] != _UPPER_BOUND:
            rivals[row] = round(figure.mean, figure.digits)
    best = (min if is_cost else max)(rivals.values(), default=None)
    winners = {row for row, mean in rivals.items() if mean == best and len(rivals) > 1}
    return [Cell(figure, row in winners) for row, figure in enumerate(figures)]


def _note(columns: Sequence[_Column]) -> str:
    groups = [group for column in columns for group in column.groups]
    counts = sorted({len(group.by_seed) for group in groups})
    runs = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    note = (
        f"The mean ± the standard deviation over seeds and class orders, on "
        f"{groups[0].outcomes[0]['scored_on']} samples. Runs in a cell: {runs}. The best mean is "
        f"bold, {_UPPER_BOUND} training aside. Time is that of training, and memory is the size of "
        "all that a run keeps: its model, its optimizer's state, its buffer and the like."
    )
    of_loops = [loop_scores.is_of_a_loop(group.outcomes[0]) for group in groups]
    if all(of_loops):
        note = (
            f"The mean ± the standard deviation over seeds. Runs in a cell: {runs}. The best mean "
            "is bold."
        )
    if any(of_loops):
        note += f" {loop_scores.NOTE}"
    if uneven := [c.name for c in columns if len({frozenset(g.by_seed) for g in c.groups}) > 1]:
        note += f" The rows do not all have the same seeds and orders in: {'; '.join(uneven)}."
    return note


def check_compiler() -> None:
    """Refuses --pdf where there is no compiler."""
    if shutil.which("pdflatex") is None:
        raise InputError("--pdf needs pdflatex, which on Debian is in texlive-latex-base")


def compiled(tabular: str) -> bytes:
    """The PDF of a LaTeX `tabular`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "table.tex").write_text(tabular, "utf-8", errors="replace")
        Path(folder, "page.tex").write_text(_DOCUMENT)
        command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode"]
        try:
            done = subprocess.run(
                [*command, "page.tex"], cwd=folder, capture_output=True, timeout=_MOST_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(f"pdflatex did not run to its end: {error}") from error
        if done.returncode:
            lines = done.stdout.decode(errors="replace").splitlines()
            cause = next((line[2:] for line in lines if line.startswith("! ")), "it gave no cause")
            raise InputError(
                f"pdflatex cannot set the table ({cause}): rename with --name what it has no "
                "letters for, or leave --pdf out"
            )
        return Path(folder, "page.pdf").read_bytes()
