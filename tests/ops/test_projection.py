import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests.helpers import DTYPES, LAYOUTS, assert_same_with_gradients, laid_out, wide


@given(
    leading=st.lists(st.integers(0, 5), max_size=2),
    rank=st.integers(0, 6),
    width=st.sampled_from([16, 33, 140]),
    dtype=st.tuples(*[st.sampled_from(DTYPES)] * 2),
    layout=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
)
def test_it_matches_float64(row_device, leading, rank, width, dtype, layout):
    values = torch.randn(*leading, width), torch.linalg.qr(torch.randn(width, rank)).Q.T
    keys, basis = map(
        laid_out, (v.to(row_device, t) for v, t in zip(values, dtype, strict=True)), layout
    )
    found, exact, rows = ck.project_keys(keys.requires_grad_(), basis), wide(keys), wide(basis)
    assert found.dtype == keys.dtype
    assert_same_with_gradients(found, exact - exact @ rows.T @ rows, keys, exact)


def test_many_tiles_under_autocast(row_device):
    keys = torch.randn(260, 150).to(row_device).requires_grad_()
    basis = torch.linalg.qr(torch.randn(150, 130)).Q.T.to(row_device).requires_grad_()
    with torch.autocast(row_device.type, torch.bfloat16):
        found = ck.project_keys(keys, basis)
    exact, rows = wide(keys), wide(basis)
    assert found.dtype == torch.float32
    assert_same_with_gradients(found, exact - exact @ rows.T @ rows, (keys, basis), (exact, rows))


@pytest.mark.not_interpreted
@pytest.mark.parametrize(
    ("count", "rank", "width"),
    [(97, 16, 64), (49, 17, 65), (145, 63, 200), (8, 5, 19), (7, 5, 19), (29, 260, 800)],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_edges_of_tiles_and_of_threads(row_device, count, rank, width, threads):
    keys = torch.randn(count, width + 3).to(row_device)[:, :width]
    basis = torch.linalg.qr(torch.randn(width, rank)).Q.T.to(row_device)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        found = ck.project_keys(keys, basis)
    finally:
        torch.set_num_threads(before)
    exact, rows = keys.double(), basis.double()
    torch.testing.assert_close(found.double(), exact - exact @ rows.T @ rows, atol=2e-5, rtol=0)


def test_gradcheck():
    inputs = wide(torch.randn(2, 3, 5)), wide(torch.randn(2, 5))
    assert torch.autograd.gradcheck(ck.project_keys, inputs)
    assert torch.autograd.gradgradcheck(ck.project_keys, inputs)


def test_opcheck(fused_row_device):
    keys = torch.randn(2, 3, 5, device=fused_row_device, requires_grad=True)
    torch.library.opcheck(torch.ops.clkernels.project_keys.default, (keys, keys[0].detach()))


@pytest.mark.parametrize(
    ("keys", "basis", "message"),
    [
        (
            torch.ones(2, 4),
            torch.ones(1, 5),
            r"basis has shape \(1, 5\), but must be \[rank, width=4",
        ),
        (torch.ones(2, 4), torch.ones(4), "basis has shape"),
        (torch.ones(()), torch.ones(1, 1), "keys has shape"),
        (torch.ones(2, 4).long(), torch.ones(1, 4), "keys is torch.int64"),
        (torch.ones(2, 4), torch.ones(1, 4, device="meta"), "basis.* is on meta"),
    ],
)
def test_bad_input_is_named(keys, basis, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.project_keys(keys, basis)
