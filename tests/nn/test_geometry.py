import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck


def assert_simplex(vertices):
    count = len(vertices)
    expected = (count * torch.eye(count, dtype=torch.float64) - 1) / (count - 1)
    assert (vertices.double() @ vertices.double().T - expected).abs().max() < 1e-6


@given(
    first=st.integers(2, 12),
    growth=st.lists(st.integers(0, 9), max_size=8),
    spare=st.integers(0, 5),
    rank=st.sampled_from([0, 1, 100]),
)
def test_any_sequence_of_growth_keeps_a_simplex_and_drifts_by_the_formula(
    first, growth, spare, rank
):
    width = first + sum(growth) + spare
    basis = ck.etf_basis(1 + torch.randn(first, rank) @ torch.randn(rank, width))
    assert_simplex(ck.etf_vertices(basis))
    for count in growth:
        grown = ck.grow_etf_basis(basis, count)
        old, new = len(basis), len(grown)
        assert new == old + count
        assert torch.equal(grown[:old], basis)
        assert_simplex(ck.etf_vertices(grown))
        cosines = (ck.etf_vertices(basis) * ck.etf_vertices(grown)[:old]).sum(1)
        assert (cosines - math.sqrt((old - 1) * new / (old * (new - 1)))).abs().max() < 1e-6
        basis = grown


def test_an_etf_is_its_own_nearest_whatever_its_scale_and_centre():
    vertices = ck.etf_vertices(ck.grow_etf_basis(torch.empty(0, 9), 5))
    torch.testing.assert_close(
        ck.etf_vertices(ck.etf_basis(3 * vertices + torch.randn(9))), vertices
    )


def test_no_rotation_of_the_fitted_etf_is_nearer_to_the_means():
    means = torch.randn(5, 8, dtype=torch.float64) * torch.arange(1, 6)[:, None]
    directions, vertices = F.normalize(means - means.mean(0)), ck.etf_vertices(ck.etf_basis(means))
    twists = 0.01 * torch.randn(200, 8, 8, dtype=torch.float64)
    rotated = vertices @ torch.linalg.matrix_exp(twists - twists.mT)
    assert ((rotated * directions).sum((1, 2)) < (vertices * directions).sum()).all()


def test_the_generator_governs_the_new_rows():
    basis = torch.eye(2, 6)
    grown = [
        ck.grow_etf_basis(basis, 2, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2)
    ]
    assert [torch.equal(grown[0], other) for other in grown[1:]] == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ck.etf_basis(torch.randn(5, 4)), "5 feature dimensions.*use wider features"),
        (lambda: ck.grow_etf_basis(torch.eye(3, 4), 2), "5 feature dimensions"),
        (lambda: ck.etf_basis(torch.randn(1, 4)), "at least 2 classes.*first task"),
        (lambda: ck.etf_basis(torch.eye(3) / torch.tensor([[1], [0], [1]])), r"\[1\].*no samples"),
        (lambda: ck.grow_etf_basis(torch.eye(3, 4), -1), "new_classes must be a count"),
        (lambda: ck.etf_vertices(torch.ones(3)), "basis must be a floating-point matrix"),
    ],
)
def test_bad_input_names_the_cause_and_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()
