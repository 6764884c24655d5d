import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cltrain.methods.shared import ridge
from tests.helpers import relative_error


def solved(rows, targets, strength):
    damping = strength * torch.eye(rows.shape[1], dtype=rows.dtype)
    return torch.linalg.solve(rows.T @ rows + damping, rows.T @ targets)


def task(count, width, classes):
    labels = torch.randint(classes, (count,))
    rows = torch.randn(count, width, dtype=torch.float64) + F.one_hot(labels, width)
    return rows, F.one_hot(labels, classes).double()


def empty(width):
    return ridge.Ridge(torch.empty(0, width).double(), torch.empty(0, 0).double())


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=4))
def test_tasks_of_any_size_give_the_fit_to_all_rows(tasks):
    torch.manual_seed(0)
    statistics, seen = empty(20), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ridge, "_BLOCK", 8)
        for classes, (count, chooses) in enumerate(tasks, 2):
            rows, targets = task(count, 20, classes)
            if chooses:
                statistics.add_and_choose(rows, targets, torch.randperm(count))
            else:
                statistics.add(rows, targets)
            seen.append((rows, F.pad(targets, (0, len(tasks) + 1 - classes))))
        expected = solved(*map(torch.cat, zip(*seen, strict=True)), 0.5)
        assert relative_error(statistics.solution(0.5), expected) < 1e-10


@pytest.mark.parametrize("count", [40, 70, 300])
def test_the_search_finds_the_best_of_all_strengths(count):
    (rows, targets), order = task(count, 60, 3), torch.randperm(count)
    held, fitted = order.tensor_split([count // 5])

    def error(strength):
        return (rows[held] @ solved(rows[fitted], targets[fitted], strength) - targets[held]).norm()

    best = min((10.0**power for power in range(-8, 9)), key=error)
    assert empty(60).add_and_choose(rows, targets, order) == best
