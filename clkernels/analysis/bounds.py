"""The stability bounds, for plain SGD on a loss that is L-Lipschitz and β-smooth."""

import math
from collections.abc import Iterable

import torch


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
    rates: Iterable[float],
    samples: int,
    *,
    lipschitz: float,
    smoothness: float,
    later_rates: Iterable[float] = (),
) -> float:
    """For a convex loss, a task's expected gap is at most (2·L²/n)·Σ η.

    It bounds the mean over data sets. A single run's gap is often larger.

    Args:
        rates: η of each of the task's own steps. None may exceed 2/β.
        samples: n, the task's training samples.
        later_rates: η of each step after the task. They are checked, but not summed. Without
            them, only the intra-task gap is bounded, since a large later step can widen the other.
    """
    rates = _checked(rates, lipschitz, smoothness)
    _check_count("samples", samples)
    largest = max([*rates, *_checked(later_rates, lipschitz, smoothness)], default=0)
    if smoothness * largest > 2:
        raise ValueError(
            f"the bound holds only for rates up to 2/smoothness = {2 / smoothness:g}, "
            f"but one is {largest:g}"
        )
    return 2 * lipschitz**2 / samples * math.fsum(rates)


def nonconvex_gap_bound(
    rates: Iterable[float],
    samples: int,
    *,
    lipschitz: float,
    smoothness: float,
    later_rates: Iterable[float] = (),
    loss_bound: float | None = None,
    batch_size: int = 1,
) -> float:
    """For any smooth loss, a task's expected gap is at most the least, over k = 0..N, of

    B·b·k/n + (2·L²/(β·n))·A·(Π_{t≥k} (1 + β·η_t) − 1), and at most B.

    It follows the proof of Hardt, Recht and Singer (2016), for batches that are drawn with
    replacement. It has the stability paper's rates, but is not quoted from that paper.
    A is Π (1 + β·η) over the later steps. The result is infinite if it overflows.

    Args:
        rates: η of each of the task's own N steps.
        samples: n, the task's training samples.
        later_rates: η of each later step. With them it is the cross-task gap, else the intra-task.
        loss_bound: B, the loss's largest value. Cross-entropy has none, and then only k = 0 holds.
        batch_size: b.
    """
    steps, later = (
        torch.tensor(_checked(given, lipschitz, smoothness), dtype=torch.float64, device="cpu")
        for given in (rates, later_rates)
    )
    _check_count("samples", samples)
    _check_count("batch_size", batch_size)
    if loss_bound is not None and not 0 <= loss_bound < math.inf:
        raise ValueError("loss_bound must be finite and at least 0")
    growth = (smoothness * steps).log1p() if smoothness else steps
    tails = torch.cat([growth.flip(0).cumsum(0).flip(0), growth.new_zeros(1)])
    # These are logarithms, since the products overflow long before the bound does.
    logs = tails + (-torch.expm1(-tails) / smoothness).log() if smoothness else tails.log()
    logs += (smoothness * later).log1p().sum() + logs.new_tensor(2 * lipschitz**2 / samples).log()
    if loss_bound is None:
        return float(logs[0].exp())
    drawn_before = loss_bound * batch_size / samples * torch.ones_like(logs).cumsum(0).sub(1)
    return min(loss_bound, float((drawn_before + logs.exp()).min()))


def _check_count(name: str, value: int) -> None:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _checked(rates: Iterable[float], lipschitz: float, smoothness: float) -> list[float]:
    listed = list(map(float, rates))
    named = {"lipschitz": [lipschitz], "smoothness": [smoothness], "each rate": listed}
    for name, values in named.items():
        if not all(0 <= value < math.inf for value in values):
            raise ValueError(f"{name} must be finite and at least 0")
    return listed
