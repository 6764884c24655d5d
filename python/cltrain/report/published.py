"""The table that sets a sweep file's published figures beside its runs' own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cltrain.options.published import Published
from cltrain.report.comparing import Comparison, Group
from cltrain.report.paper import renamed
from cltrain.report.tables import Table
from cltrain.store import results
from cltrain.store.results import Estimate, estimate

# Runs that agree to rounding have no spread to measure a difference by.
_LEAST_SPREAD = 0.005


class Gap(NamedTuple):
    """A published figure and ours."""

    published: Published
    ours: Estimate

    @property
    def difference(self) -> float | None:
        return None if self.ours.mean is None else self.ours.mean - self.published.mean

    @property
    def in_spreads(self) -> float | None:
        """The difference over our standard deviation, if there is one."""
        if self.difference is None or (spread := self.ours.spread or 0) < _LEAST_SPREAD:
            return None
        return self.difference / spread


def gaps(group: Group) -> list[Gap]:
    """One for each figure that the sweep file gives for the setting, if it was tested."""
    figures = dict.fromkeys(f for run in group.by_seed.values() for f in run.note.published)
    if not figures or group.outcomes[0]["scored_on"] != "test":
        return []
    summaries = list(map(results.summarize, group.outcomes))
    return [
        Gap(figure, estimate(each.get(results.SUMMARY_KEYS[figure.metric]) for each in summaries))
        for figure in figures
    ]


def table(comparisons: Sequence[Comparison], names: Mapping[str, str]) -> Table | None:
    """The table, if any run on the test set has a published figure."""
    rows: list[list[str | Estimate]] = []
    for part in comparisons:
        for group in sorted(part.groups, key=lambda group: group.position):
            name = ", ".join([*([part.name] if comparisons[1:] else []), group.name])
            for gap in gaps(group):
                theirs = gap.published
                figures = gap.ours, Estimate(theirs.mean, theirs.spread)
                differences = Estimate(gap.difference, None), Estimate(gap.in_spreads, None, 1)
                label = renamed(name, names), theirs.metric, str(len(group.by_seed))
                rows.append([*label, *figures, *differences, theirs.source])
    note = (
        "The difference is ours less the published figure, and the spread is our standard "
        "deviation over seeds and class orders. A published ± is as its source prints it, and may "
        "be a standard error. Published figures are for the sweep file's settings, which flags may "
        "have changed."
    )
    head = ["Setting", "Figure", "Runs", "Ours", "Published", "Difference", "In spreads", "Source"]
    return Table("published", note, head, rows) if rows else None
