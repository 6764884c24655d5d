"""A figure over several seeds."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple


class Estimate(NamedTuple):
    """A mean over seeds, and its spread: a standard deviation, or half of a 95% interval."""

    mean: float | None
    spread: float | None
    digits: int = 2
    interval: bool = False

    def __str__(self) -> str:
        if self.mean is None:
            return "undefined"
        style = f"{'+' * self.interval}z.{self.digits}f"
        if self.spread is None:
            return f"{self.mean:{style}}"
        if self.interval:
            low, high = self.mean - self.spread, self.mean + self.spread
            return f"{self.mean:{style}} [{low:{style}}, {high:{style}}]"
        return f"{self.mean:{style}} ± {self.spread:{style}}"


def estimate(values: Iterable[float | None], digits: int = 2) -> Estimate:
    """The mean and the standard deviation. Both are undefined if any value is."""
    listed = list(values)
    known = [value for value in listed if value is not None]
    if not known or len(known) < len(listed):
        return Estimate(None, None)
    return Estimate(statistics.fmean(known), statistics.stdev(known) if known[1:] else None, digits)
