import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from clkernels.nn import RidgeRegression, ridge
from clkernels.nn.krylov import ShiftedSystems
from tests.helpers import relative_error


def solved(rows, targets, strength):
    damping = strength * torch.eye(rows.shape[1], dtype=rows.dtype)
    return torch.linalg.solve(rows.T @ rows + damping, rows.T @ targets)


def task(count, width, classes):
    labels = torch.randint(classes, (count,))
    rows = torch.randn(count, width, dtype=torch.float64) + F.one_hot(labels, width)
    return rows, F.one_hot(labels, classes).double()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=4))
def test_tasks_of_any_size_give_the_fit_to_all_rows(tasks):
    torch.manual_seed(0)
    statistics, seen = RidgeRegression(20), []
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
    assert RidgeRegression(60).add_and_choose(rows, targets, order) == best


@given(rank=st.integers(1, 12), columns=st.integers(1, 4), repeats=st.booleans())
def test_one_krylov_space_solves_every_shift_of_a_matrix_of_low_rank(rank, columns, repeats):
    torch.manual_seed(0)
    rows, targets = torch.randn(rank, 320).double(), torch.randn(320, columns).double()
    targets[:, -1] = targets[:, 0 if repeats else -1]
    systems = ShiftedSystems(rows.T @ rows, targets)
    for shift in (1e6, 1e3, 1.0):
        expected = torch.linalg.solve(rows.T @ rows + shift * torch.eye(320).double(), targets)
        assert relative_error(systems.solve(shift), expected) < 2e-6


def test_the_search_factorises_only_for_strengths_that_the_space_cannot_solve(monkeypatch):
    (rows, targets), order = task(500, 320, 2), torch.randperm(500)
    held, fitted = order.tensor_split([100])
    errors = {
        strength: (rows[held] @ solved(rows[fitted], targets[fitted], strength) - targets[held])
        for strength in (10.0**power for power in range(-8, 9))
    }
    solve, factorised = ridge._solve, []
    monkeypatch.setattr(ridge, "_BLOCK", 100)
    monkeypatch.setattr(
        ridge, "_solve", lambda *given: factorised.append(given[2]) or solve(*given)
    )
    best = min(errors, key=lambda strength: errors[strength].norm())
    assert RidgeRegression(320).add_and_choose(rows, targets, order) == best
    assert 0 < max(factorised) < 1000


def test_rows_of_another_width_or_fewer_targets_are_refused():
    regression = RidgeRegression(4)
    regression.add(torch.randn(3, 4), torch.eye(3))
    for rows, targets in ((torch.randn(3, 5), torch.eye(3)), (torch.randn(2, 4), torch.eye(2))):
        with pytest.raises(ValueError, match=r"rows must be \[N, 4\] and targets \[N, 3 or more"):
            regression.add(rows, targets)
