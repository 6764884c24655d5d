"""A comparison's figures over its rounds, as printed cells and as a row of a CSV file."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from bench.runs.protocol import Outcome

HEAD = "Code", "Training s", "Range", "÷ ours", "Whole s", "÷ ours", "Steps", "Class-IL", "Peak MiB"


class Figures(NamedTuple):
    """One contender's. A time is the median over rounds, and so is its ratio to ours."""

    code: str
    train_seconds: float
    train_least: float
    train_most: float
    train_ratio: float
    run_seconds: float | None
    run_ratio: float | None
    steps: int
    class_il: float | None
    class_il_spread: float | None
    """The standard deviation over the rounds' seeds."""
    peak_mib: int

    @classmethod
    def of(
        cls, code: str, own: Sequence[Outcome], ours: Sequence[Outcome], peak: float
    ) -> "Figures":
        def medians(field: str) -> tuple[Any, Any]:
            times, bases = ([getattr(one, field) for one in side] for side in (own, ours))
            if None in times:
                return None, None
            ratios = (time / base for time, base in zip(times, bases, strict=True))
            return statistics.median(times), statistics.median(ratios)

        seconds, ratio = medians("train_seconds")
        times = [one.train_seconds for one in own]
        scores = [one.accuracy for one in own if one.accuracy is not None]
        return cls(
            code,
            seconds,
            min(times),
            max(times),
            ratio,
            *medians("run_seconds"),
            own[0].steps,
            statistics.fmean(scores) if scores else None,
            statistics.stdev(scores) if scores[1:] else None,
            round(peak),
        )

    def cells(self) -> list[object]:
        """Those under `HEAD`."""
        seconds, least, most, *others = ("" if x is None else f"{x:.2f}" for x in self[1:7])
        score = " ± ".join(
            f"{x:.1f}" for x in (self.class_il, self.class_il_spread) if x is not None
        )
        return [self.code, seconds, f"{least}–{most}", *others, self.steps, score, self.peak_mib]

    def row(self) -> dict[str, object]:
        return {
            key: round(x, 3) if isinstance(x, float) else x for key, x in self._asdict().items()
        }
