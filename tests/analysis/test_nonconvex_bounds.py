import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clkernels.analysis import gap_bound, nonconvex_gap_bound

UNIT = {"lipschitz": 1, "smoothness": 1}


@pytest.mark.parametrize(
    ("c", "continuous", "expected"),
    [
        (1, False, [0.0254286, 0.1]),
        (0.1, False, [0.00133371, 0.0022231]),
        (1, True, [0.0019802, 0.00296537]),
    ],
)
def test_the_second_of_three_tasks(c, continuous, expected):
    rates, later = ([c / (100 * task * continuous + t + 1) for t in range(100)] for task in (1, 2))
    found = [
        nonconvex_gap_bound(rates, 1000, later_rates=r, loss_bound=1, **UNIT) for r in ((), later)
    ]
    assert found == pytest.approx(expected, rel=1e-5)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 2, width=32), max_size=20), st.integers(1, 100))
def test_without_curvature_it_is_the_convex_bound(rates, samples):
    flat = {"lipschitz": 2, "smoothness": 0}
    convex = gap_bound(rates, samples, **flat)
    assert nonconvex_gap_bound(rates, samples, **flat) == pytest.approx(convex)
    assert nonconvex_gap_bound(rates, samples, lipschitz=2, smoothness=1) >= convex * (1 - 1e-9)


def test_products_may_overflow():
    options = UNIT | {"later_rates": [1] * 5000}
    assert nonconvex_gap_bound([1] * 10, 1000, **options) == math.inf
    assert nonconvex_gap_bound(
        [1] * 10, 1000, loss_bound=2, batch_size=3, **options
    ) == pytest.approx(0.06)


def test_the_convex_bound_checks_later_rates_and_does_not_sum_them():
    assert gap_bound([1], 10, later_rates=[2], **UNIT) == gap_bound([1], 10, **UNIT)
    with pytest.raises(ValueError, match="but one is 3"):
        gap_bound([1], 10, later_rates=[3], **UNIT)
