"""The stability bounds, for plain SGD on a loss that is L-Lipschitz and β-smooth."""

import math
from collections.abc import Iterable


def forgetting_bound(
    cga: float, later_rates: Iterable[float], *, lipschitz: float, smoothness: float
) -> float:
    """A task's empirical forgetting is at most −CGA + (β·L²/2)·Σ η².

    Args:
        cga: the task's cumulative gradient alignment.
        later_rates: η of each step after the task.
    """
    rates = _checked(later_rates, lipschitz, smoothness)
    return -cga + smoothness * lipschitz**2 / 2 * math.fsum(rate**2 for rate in rates)


def gap_bound(
    rates: Iterable[float], samples: int, *, lipschitz: float, smoothness: float
) -> float:
    """For a convex loss, each expected gap of a task is at most (2·L²/n)·Σ η.

    It bounds the mean over data sets. A single run's gap is often larger.

    Args:
        rates: η of each of the task's own steps. None may exceed 2/β.
        samples: n, the task's training samples.
    """
    rates = _checked(rates, lipschitz, smoothness)
    if samples < 1:
        raise ValueError(f"samples must be at least 1, not {samples}")
    if smoothness * max(rates, default=0) > 2:
        raise ValueError(
            f"the bound holds only for rates up to 2/smoothness = {2 / smoothness:g}, "
            f"but one is {max(rates):g}"
        )
    return 2 * lipschitz**2 / samples * math.fsum(rates)


def _checked(rates: Iterable[float], lipschitz: float, smoothness: float) -> list[float]:
    listed = list(map(float, rates))
    named = {"lipschitz": [lipschitz], "smoothness": [smoothness], "each rate": listed}
    for name, values in named.items():
        if not all(0 <= value < math.inf for value in values):
            raise ValueError(f"{name} must be finite and at least 0")
    return listed
