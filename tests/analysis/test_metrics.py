import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clkernels.analysis import accuracy_metrics, stability_curves


def test_the_four_meanings_of_forgetting_differ():
    rows = [[60], [80, 90], [85, 70, 95]]
    assert accuracy_metrics(rows, before=[10, 30, 50], untrained=[10, 20, 10]) == pytest.approx(
        {
            "final_accuracy": 250 / 3,
            "average_accuracy": (60 + 85 + 250 / 3) / 3,
            "backward_transfer": 2.5,
            "forward_transfer": 25,
            "forgetting": 7.5,
            "forgetting_from_peak": 10,
            "forgetting_from_first": -2.5,
            "forgetting_stepwise": -6.25,
        }
    )


def test_one_task_has_no_forgetting_and_no_transfer():
    metrics = accuracy_metrics([[70]], before=[10], untrained=[10])
    assert {name for name, value in metrics.items() if value is not None} == {
        "final_accuracy",
        "average_accuracy",
    }


@given(tasks=st.integers(2, 6))
def test_they_are_ordered_on_any_square_matrix(tasks):
    metrics = accuracy_metrics(100 * torch.rand(tasks, tasks))
    assert metrics["forgetting_from_peak"] >= max(0, metrics["forgetting"])
    assert (
        metrics["forgetting"] >= metrics["forgetting_from_first"] == -metrics["backward_transfer"]
    )
    assert metrics["forward_transfer"] is None


def test_a_short_row_is_named():
    with pytest.raises(ValueError, match="row 1 has 1 accuracies"):
        accuracy_metrics([[1], [1]])


def test_figures_that_need_a_skipped_row_are_undefined():
    found = accuracy_metrics([[60], None, [85, 70, 100]])
    assert {key: value for key, value in found.items() if value is not None} == {
        "final_accuracy": 85
    }


def test_a_dip_stays_in_the_minimum_after_it_has_been_regained():
    assert stability_curves([[10], [90], [40, 50], [70, 80], [60, 90, 20]]) == {
        "min_accuracy": [None, None, 40, 40, 65],
        "worst_case_accuracy": [10, 90, 45, 60, 50],
        "stability_gap": [None, None, 0, 30, 10],
    }
    with pytest.raises(ValueError, match="row 1 has 1 accuracies, but needs 2"):
        stability_curves([[1, 2], [3]])


@given(st.lists(st.lists(st.integers(0, 100), min_size=1, max_size=4), min_size=1))
def test_the_worst_case_never_exceeds_the_mean(rows):
    rows.sort(key=len)
    for row, worst in zip(rows, stability_curves(rows)["worst_case_accuracy"], strict=True):
        assert worst <= sum(row) / len(row) + 1e-9
