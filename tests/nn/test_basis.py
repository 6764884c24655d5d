import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck


def held(basis, queries):
    return float((queries.double() @ basis.double().T).square().sum() / queries.square().sum())


def off_orthonormal(basis):
    return float((basis.double() @ basis.double().T - torch.eye(len(basis))).abs().max())


@given(rows=st.integers(1, 30), energy=st.floats(0.3, 0.999), first=st.booleans())
def test_it_adds_the_fewest_rows_that_hold_the_energy(rows, energy, first):
    old = None if first else ck.extend_basis(None, torch.randn(3, 12), energy=1.0)
    queries, kept = torch.randn(rows, 12) + 1, 0 if first else 3
    basis = ck.extend_basis(old, queries, energy=energy)
    assert held(basis, queries) >= energy - 1e-6
    assert len(basis) == kept or held(basis[:-1], queries) < energy
    assert first or torch.equal(basis[:3], old)


@given(rows=st.integers(1, 30), energy=st.sampled_from([0.5, 0.9, 0.99, 1]), first=st.booleans())
def test_the_moments_give_the_space_that_the_queries_give(rows, energy, first):
    old = None if first else ck.extend_basis(None, torch.randn(3, 12), energy=1.0)
    queries = torch.randn(rows, 12) + 1
    wanted = ck.extend_basis(old, queries, energy=energy)
    found = ck.extend_basis(old, 7 * queries.T @ queries, energy=energy, moments=True)
    torch.testing.assert_close(found.T @ found, wanted.T @ wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("update", ["residual", "svd"])
@pytest.mark.parametrize("energy", [0.975, 1.0])
def test_it_stays_orthonormal_over_50_tasks(energy, update):
    basis, shared = None, 30 * torch.randn(3, 128)
    for _ in range(50):
        queries = torch.randn(40, 5) @ torch.cat([shared, 10 * torch.randn(2, 128)])
        basis = ck.extend_basis(basis, queries, energy=energy, update=update)
        assert off_orthonormal(basis) < 1e-6
    if update == "residual" and energy == 1:  # and takes up no rounding errors
        assert len(basis) == 103


def test_the_papers_update_lets_large_queries_swamp_the_old_basis():
    old, queries = torch.eye(4)[:1], 100 * torch.eye(4)[1:2]
    assert len(ck.extend_basis(old, queries, energy=0.975)) == 2
    assert ck.extend_basis(old, queries, energy=0.975, update="svd").abs().tolist() == [
        [0, 1, 0, 0]
    ]


def test_a_full_basis_and_empty_queries_add_nothing():
    full = ck.extend_basis(None, torch.randn(9, 4).bfloat16(), energy=1.0)
    assert torch.equal(ck.extend_basis(full, torch.randn(9, 4), energy=1.0), full)
    assert (full.shape, full.dtype) == ((4, 4), torch.float32)
    for queries in (torch.zeros(0, 4), torch.zeros(3, 4)):
        assert ck.extend_basis(None, queries, energy=0.9).shape == (0, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"energy": 97.5}, "energy must be"),
        ({"basis": torch.eye(3)}, "queries has width 4, but basis has 3"),
        ({"queries": torch.full((1, 4), torch.nan)}, "NaN"),
        ({"queries": torch.ones(4)}, "queries must be"),
        ({"moments": True}, "square matrix"),
        ({"update": "qr"}, "unknown update"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        ck.extend_basis(**{"basis": None, "queries": torch.ones(2, 4), "energy": 0.9} | change)
