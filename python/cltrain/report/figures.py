"""The report's figures, each as PNG and PDF."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from cltrain.report import classes, loop_scores, tables
from cltrain.report.comparing import Group
from cltrain.report.costs import COSTS
from cltrain.store.results import DECOMPOSITION, estimate

_WIDTH = 10
_STYLE: Any = {
    "text.parse_math": False,  # a "$" in a name is text
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
# Okabe and Ito's colours, which those with a colour-vision deficiency can tell apart.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000"]
_MOST_NUMBERED = 12
_DRAWN_COSTS = "flops", "memory", "peak-memory"
# The names of more classes could not be read, and more matrices would take long to draw.
_MOST_CLASSES, _MOST_CONFUSIONS = 30, 6


class Picture(NamedTuple):
    """One figure of the report, with its caption and the stem of its files' names."""

    stem: str
    caption: str
    png: bytes
    pdf: bytes

    def files(self) -> dict[str, bytes]:
        """The contents of its PNG and PDF files, by name."""
        return {f"{self.stem}.png": self.png, f"{self.stem}.pdf": self.pdf}


def build(groups: Sequence[Group]) -> dict[str, Picture]:
    """Draws all figures of the report, and returns them by stem."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such a name
        return {stem: Picture(stem, text, *_saved(figure)) for stem, text, figure in _drawn(groups)}


def _drawn(groups: Sequence[Group]) -> Iterator[tuple[str, str, Figure]]:
    if loop_scores.is_of_a_loop(groups[0].outcomes[0]):
        names = loop_scores.metrics_of(run for group in groups for run in group.outcomes)
        for number, name in enumerate(names, 1):
            caption = f"The mean {name} on the tasks so far. A band is one standard deviation."
            yield f"curve-{number}", caption, _curves(groups, {name: name}, loop_scores.matrix)
        return
    labels = {key: f"{title} accuracy (%)" for key, title in tables.titles(groups).items()}
    yield (
        "methods",
        "Each seed's final accuracy, and the mean with its standard deviation.",
        _side_by_side(groups),
    )
    yield (
        "accuracy",
        "The mean accuracy on the tasks so far. A band is one standard deviation.",
        _curves(groups, labels, lambda outcome, key: outcome["accuracy"][key]),
    )
    if any(run.get("anytime") for group in groups for run in group.outcomes):
        caption = "The accuracy on the classes seen so far, during training. Each line is a seed."
        yield "anytime", caption, _anytime(groups)
    if any(map(_watched, groups)):
        caption = (
            "The first task's accuracy during training, where a dip after a task's start is the "
            "stability gap, and the worst case over all tasks so far. Each line is a seed, and the "
            "grey lines are the first run's last points of each task."
        )
        yield "stability", caption, _stability(groups)
    costs = [name for name in _DRAWN_COSTS if any(COSTS[name].of(g.outcomes).mean for g in groups)]
    if costs and groups[1:]:
        caption = "The final accuracy against each measured cost. A bar is one standard deviation."
        yield "costs", caption, _against_costs(groups, costs)
    for key, title in tables.titles(groups).items():
        caption = f"{title} accuracy (%) on each task after each task, averaged over seeds."
        yield f"matrix-{title.lower()}", caption, _matrices(groups, key)
    if counted := [group for group in groups if classes.counted(group)]:
        caption = "The share (%) of each class's samples that is predicted as each class."
        if len(classes.counted(counted[0])[0]["class_names"]) > _MOST_CLASSES:
            caption += f" Shown are the {_MOST_CLASSES} classes in the most mistakes."
        if len(counted) > _MOST_CONFUSIONS:
            caption += f" Shown are the first {_MOST_CONFUSIONS} settings."
        yield "confusion", caption, _confusions(counted[:_MOST_CONFUSIONS])
    if any(map(_parts, groups)):
        caption = "The three parts of forgetting. The two gaps usually have opposite signs."
        yield "decomposition", caption, _decomposition([group for group in groups if _parts(group)])
        caption = "One point for each task and seed. On the line, the two are equal."
        yield "alignment", caption, _alignment(groups)


def _saved(figure: Figure) -> tuple[bytes, bytes]:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    figure.set_layout_engine("none")  # saving the PNG has laid it out
    figure.savefig(pdf, format="pdf")
    return png.getvalue(), pdf.getvalue()


def _figure(height: float, *, of_squares: bool = False) -> Figure:
    """Square panels that leave room are packed in the middle, with their colour bar beside them."""
    return Figure(figsize=(_WIDTH, height), layout="compressed" if of_squares else "constrained")


def _label(group: Group, width: int = 60) -> str:
    # A legend drops a label that starts with an underscore.
    return textwrap.fill(group.name, width, max_lines=3, placeholder=" …").replace("_", " ")


def _styled(groups: Sequence[Group]) -> Iterator[tuple[Group, dict[str, Any]]]:
    looks = zip(itertools.cycle("osD^vP"), itertools.cycle(["-", "--", ":", "-."]))
    styles = ((look, colour) for look in looks for colour in _COLOURS)
    for group, ((marker, line), colour) in zip(groups, styles, strict=False):
        yield group, {"color": colour, "marker": marker, "linestyle": line, "markersize": 4}


def _legend_below(figure: Figure, axes: Any, count: int) -> None:
    columns = min(count, 3)
    figure.set_figheight(figure.get_figheight() + 0.24 * math.ceil(count / columns))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns)


def _name_rows(axes: Any, groups: Sequence[Group]) -> None:
    axes.set_yticks(range(len(groups)), [_label(group) for group in groups])
    axes.set_ylim(len(groups) - 0.5, -0.5)


def _side_by_side(groups: Sequence[Group]) -> Figure:
    figure, titles = _figure(0.8 + 0.3 * len(groups)), tables.titles(groups)
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for row, group in enumerate(groups):
            finals = [tables.final(outcome, key) for outcome in group.outcomes]
            mean, spread, *_ = estimate(finals)
            axes.plot(finals, [row] * len(finals), "o", color="#b0b0b0", markersize=3)
            axes.errorbar(mean, row, xerr=spread, fmt="o", color=_COLOURS[0], capsize=3)
        axes.set_xlabel(f"{title} accuracy (%)")
        axes.grid()
    _name_rows(panels[0], groups)
    return figure


def _anytime(groups: Sequence[Group]) -> Figure:
    figure = _figure(3.6)
    axes = figure.subplots()
    for group, style in _styled(groups):
        curves = [run["anytime"] for run in group.outcomes if run.get("anytime")]
        for seed, curve in enumerate(curves):
            style.update(marker=None, alpha=0.7, label=None if seed else _label(group))
            axes.plot(curve["samples"], curve["accuracy"], **style)
    axes.set(xlabel="Training samples", ylabel="Accuracy (%)")
    axes.grid()
    _legend_below(figure, axes, len(groups))
    return figure


def _watched(group: Group) -> list[dict[str, Any]]:
    """The curves of those runs that have one for each task."""
    curves = (run.get("anytime") or {} for run in group.outcomes)
    return [c for c in curves if c.get("worst_case") and None not in c.get("by_task", [None])]


def _stability(groups: Sequence[Group]) -> Figure:
    figure = _figure(5.4)
    first, worst = panels = figure.subplots(2, sharex=True)
    for group, style in _styled(groups):
        for seed, curve in enumerate(_watched(group)):
            style.update(marker=None, alpha=0.7, lw=1, label=None if seed else _label(group))
            first.plot(curve["samples"], [row[0] for row in curve["by_task"]], **style)
            worst.plot(curve["samples"], curve["worst_case"], **style)
    curve = next(filter(None, map(_watched, groups)))[0]
    *ends, _ = dict(zip(map(len, curve["by_task"]), curve["samples"], strict=True)).values()
    for axes in panels:
        axes.vlines(ends, 0, 1, "#b0b0b0", lw=0.8, transform=axes.get_xaxis_transform(), zorder=1)
        axes.grid(axis="y")
    first.set_ylabel("Accuracy on task 1 (%)")
    worst.set(xlabel="Training samples", ylabel="Worst-case accuracy (%)")
    _legend_below(figure, first, len(groups))
    return figure


def _against_costs(groups: Sequence[Group], metrics: Sequence[str]) -> Figure:
    figure = _figure(3.2)
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, cost in zip(panels, map(COSTS.__getitem__, metrics), strict=True):
        # A cost of zero, or one that was not measured, has no place on a logarithmic axis.
        amounts = [cost.of(group.outcomes).mean or math.nan for group in groups]
        for amount, (group, style) in zip(amounts, _styled(groups), strict=True):
            mean, spread, *_ = estimate(tables.final(run, "class_il") for run in group.outcomes)
            style.update(linestyle="", markersize=6, capsize=3, label=_label(group, 48))
            axes.errorbar(amount, mean, yerr=spread, **style)
        axes.set(xscale="log", xlabel=cost.title)
        axes.set_xlim(np.nanmin(amounts) / 2, np.nanmax(amounts) * 2)
        is_narrow = np.nanmax(amounts) < 30 * np.nanmin(amounts)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid()
    panels[0].set_ylabel(f"{tables.titles(groups)['class_il']} accuracy (%)")
    _legend_below(figure, panels[0], len(groups))
    return figure


def _scored_in_all(matrices: Sequence[list[Any]]) -> dict[int, tuple[Any, ...]]:
    """By the task's index, each run's row, for the tasks after which all of them were scored."""
    by_task = enumerate(zip(*matrices, strict=True))
    return {after: rows for after, rows in by_task if None not in rows}


def _curves(
    groups: Sequence[Group], titles: Mapping[str, str], matrix: Callable[[Any, str], Any]
) -> Figure:
    figure = _figure(3.6)
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for group, style in _styled(groups):
            rows = _scored_in_all([matrix(run, key) for run in group.outcomes])
            curves = np.array([np.array(row, float).mean(1) for row in rows.values()]).T
            tasks, mean = np.array(list(rows)) + 1, curves.mean(0)
            axes.plot(tasks, mean, label=_label(group, 48), **style)
            if len(curves) > 1:
                spread = curves.std(0, ddof=1)
                axes.fill_between(
                    tasks, mean - spread, mean + spread, color=style["color"], alpha=0.12, lw=0
                )
        axes.set(xlabel="After task", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid()
    _legend_below(figure, panels[0], len(groups))
    return figure


def _matrices(groups: Sequence[Group], key: str) -> Figure:
    tasks, columns = len(groups[0].outcomes[0]["classes"]), min(len(groups), 3)
    rows = math.ceil(len(groups) / columns)
    figure = _figure(3.2 * rows, of_squares=True)
    panels = figure.subplots(rows, columns, squeeze=False)
    for axes, group in zip(panels.flat, groups, strict=False):
        scored = _scored_in_all([run["accuracy"][key] for run in group.outcomes])
        matrix = np.full((len(scored), tasks), np.nan)
        for place, (after, by_seed) in enumerate(scored.items()):
            matrix[place, : after + 1] = np.mean(by_seed, 0)
        edges = (0.5, tasks + 0.5, len(scored) + 0.5, 0.5)
        aspect = max(1, tasks / max(len(scored), _MOST_NUMBERED))  # A row must not be a hairline.
        image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=100, extent=edges, aspect=aspect)
        axes.set(xlabel="Task", ylabel="After task")
        numbers = {place: after + 1 for place, after in enumerate(scored, 1)}
        axes.yaxis.set_major_formatter(lambda place, _, numbers=numbers: numbers.get(place, ""))
        axes.set_title(_label(group, 38), fontsize=9)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _write_values(axes, matrix, first=1)
    for axes in panels.flat[len(groups) :]:
        axes.set_axis_off()
    figure.colorbar(image, ax=panels[0], shrink=0.8, label="%")
    return figure


def _confusions(groups: Sequence[Group]) -> Figure:
    columns = min(len(groups), 2)
    rows = math.ceil(len(groups) / columns)
    figure = _figure(4.8 * rows, of_squares=True)
    panels = figure.subplots(rows, columns, squeeze=False)
    for axes, group in zip(panels.flat, groups, strict=False):
        names, matrix = classes.confusion(group, _MOST_CLASSES)
        names = [name if len(name) <= 24 else f"{name[:23]}…" for name in names]
        names = [" ".join(name.encode(errors="replace").decode().split()) for name in names]
        image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(range(len(names)), names, rotation=90, size=7)
        axes.set_yticks(range(len(names)), names, size=7)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.set_title(_label(group, 48), fontsize=9)
        _write_values(axes, np.where(matrix >= 0.5, matrix, np.nan), first=0)
    for axes in panels.flat[len(groups) :]:
        axes.set_axis_off()
    figure.colorbar(image, ax=panels[0], shrink=0.8, label="%")
    return figure


def _write_values(axes: Any, matrix: np.ndarray, *, first: int) -> None:
    """Writes each percentage into its cell, if there is room."""
    if matrix.shape[1] > _MOST_NUMBERED:
        return
    for row, column in np.argwhere(~np.isnan(matrix)):
        value = matrix[row, column]
        look = {"color": "white" if value > 60 else "black", "size": 7, "in_layout": False}
        axes.text(column + first, row + first, f"{value:.0f}", ha="center", va="center", **look)


def _parts(group: Group) -> dict[str, float]:
    """The signed means of the parts of forgetting, or an empty dict if one is undefined."""
    means = {
        key: estimate(analysis[key] for analysis in tables.analyses(group)).mean
        for key in DECOMPOSITION
    }
    known = {key: mean for key, mean in means.items() if mean is not None}
    return known if len(known) == len(means) else {}


def _decomposition(groups: Sequence[Group]) -> Figure:
    figure, parts = _figure(0.9 + 0.3 * len(groups)), list(map(_parts, groups))
    axes, rows = figure.subplots(), np.arange(len(groups))
    above, below = np.zeros((2, len(groups)))
    for key, colour in zip(("igg", "empirical_forgetting", "cgg"), _COLOURS, strict=False):
        values = np.array([means[key] for means in parts])
        start = np.where(values < 0, below, above)
        axes.barh(rows, values, 0.65, start, color=colour, label=DECOMPOSITION[key])
        above, below = above + values.clip(min=0), below + values.clip(max=0)
    sums = [means["expected_forgetting"] for means in parts]
    axes.plot(
        sums,
        rows,
        "D",
        color="black",
        markeredgecolor="white",
        label="Expected forgetting, their sum",
    )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set_xlabel("Loss")
    axes.grid(axis="x")
    _name_rows(axes, groups)
    figure.set_figheight(figure.get_figheight() + 0.3)
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def _alignment(groups: Sequence[Group]) -> Figure:
    figure, shown = _figure(4.4), 0
    axes = figure.subplots()
    for group, style in _styled(groups):
        if _parts(group):
            cga, forgetting = (
                np.array(
                    [
                        value
                        for analysis in tables.analyses(group)
                        for value in analysis["per_task"][key]
                    ],
                    float,
                )
                for key in ("cga", "empirical_forgetting")
            )
            style.update(linestyle="", alpha=0.7)
            axes.plot(-cga, forgetting, label=_label(group, 48), **style)
            shown += 1
    axes.axline((0, 0), slope=1, color="#606060", linewidth=0.8)
    axes.set(
        xlabel="−CGA: the forgetting that the gradients predict", ylabel="Empirical forgetting"
    )
    axes.grid()
    _legend_below(figure, axes, shown)
    return figure
